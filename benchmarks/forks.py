"""Forks, reverts and commands, and what a fork costs in disk and memory."""

import asyncio
import os
import shlex
import subprocess
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import peers
from common import Table, Times, make_project, store_bytes

import shepherd as sp

PAUSE = 0.05
"""Between samples, as between an agent's steps. The burst has none."""


async def fork_once(times: Times, scope: sp.Scope, at: sp.Commit | None = None) -> None:
    await asyncio.sleep(PAUSE)
    with times.sample():
        fork = await scope.fork(at)
        done = await fork.sh("true")
    assert done.exit_code == 0
    await fork.discard()


async def revert_once(times: Times, scope: sp.Scope, to: sp.Commit) -> None:
    await asyncio.sleep(PAUSE)
    with times.sample():
        await scope.revert(to)
        done = await scope.sh("true")
    assert done.exit_code == 0


async def forks_and_reverts(root: sp.Scope, samples: int) -> tuple[Times, Times, Times]:
    """The times of forks at the head, of forks at past commits, and of reverts."""
    head, past, back, steps = Times(), Times(), Times(), []
    for number in range(samples):
        await root.sh(f"echo {number} > step")
        steps.append(root.head)
        await fork_once(head, root)
    for commit in steps:
        await fork_once(past, root, commit)
    for commit in reversed(steps[:-1]):
        await revert_once(back, root, commit)
    return head, past, back


async def against_docker(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 100)
    forks, reverts = peers.docker(args.image, project, 20) if args.image else (None, None)
    peer = peers.peer_fork(args.peer, project, scratch, 20) if args.peer else None
    burst = Times()
    async with sp.open(project) as root:
        head, past, back = await forks_and_reverts(root, args.samples)
        for _ in range(5):
            await asyncio.sleep(1)
            with burst.sample():
                made = [(fork := await root.fork(), await fork.sh("true")) for _ in range(64)]
            burst[-1] /= len(made)
            for fork, _ in made:
                await fork.discard()
    portable = Times()
    async with sp.open(project, backend="portable") as root:
        for number in range(args.samples):
            await root.sh(f"echo {number} > step")
            await fork_once(portable, root)
    table.faster("Fork at the head", head, "Docker", forks, 50)
    table.faster("Fork at a past commit", past, "Docker", forks, 50)
    table.faster("Fork at the head", head, "`shepherd-ai`, no command run", peer)
    table.faster("Revert", back, "Docker", reverts, 50)
    table.faster("64 forks with no pause, each", burst, "Docker", forks, 30)
    table.faster("Fork, `portable` backend, into a pooled directory", portable, "Docker", forks)


async def scaling(table: Table, scratch: Path, args: Namespace) -> None:
    cases = {"base": (100, 1), "Fork with 100,000 files": (100_000, 1), "Fork after 1,000 steps": (100, 1000)}
    scopes, times = {}, {name: Times() for name in cases}
    async with AsyncExitStack() as stack:
        for number, (name, (files, steps)) in enumerate(cases.items()):
            scopes[name] = await stack.enter_async_context(
                sp.open(make_project(scratch / str(number), files))
            )
            for step in range(steps):
                await scopes[name].sh(f"echo {step} > step{step}")
        os.sync()
        for _ in range(args.samples):
            for name, scope in scopes.items():
                await fork_once(times[name], scope)
    for name in list(cases)[1:]:
        table.within(name, times[name], "100 files, one step", times["base"], 1.5)


async def overhead(table: Table, scratch: Path, args: Namespace) -> None:
    async with sp.open(make_project(scratch / "project", 100)) as root:
        for name, step in (
            ("A recorded `true`", "true"),
            ("The same after a step wrote 20,000 files", "mkdir many; cd many; seq 20000 | xargs touch"),
        ):
            await root.sh(step)
            ours, bare = Times(), Times()
            for _ in range(args.samples * 4):
                with ours.sample():
                    await root.sh("true")
                with bare.sample():
                    subprocess.run(["/bin/bash", "-c", "true"], check=True)
            table.within(name, ours, "`bash -c true`", bare, 4)
        writes = Times()
        for number in range(args.samples * 4):
            with writes.sample():
                await root.sh(f"echo {number} > $SHEPHERD_PROJECT/step")
        table.within("A recorded step that writes a file", writes, "`bash -c true`", bare)


_MAPPER = (
    "import mmap, time; f = open('mapped', 'w+b'); f.truncate(10 << 20); m = mmap.mmap(f.fileno(), 0); "
    "m.write(__import__('os').urandom(10 << 20)); open('ready', 'w'); time.sleep(600)"
)


async def background(table: Table, scratch: Path, args: Namespace) -> None:
    """What stopping the processes, and reading mapped files again, adds to a step."""
    starts = {
        "none": "true",
        "A step beside a background process": "sleep 600 &",
        "The same, if that has 10 MB mapped writable": (
            f"{shlex.quote(sys.executable)} -c {shlex.quote(_MAPPER)} & until test -e ready; do sleep 0.01; done"
        ),
    }
    async with sp.open(make_project(scratch / "project", 100)) as root:
        scopes, times = {name: await root.fork() for name in starts}, {name: Times() for name in starts}
        for name, start in starts.items():
            await scopes[name].sh(start)
        for number in range(args.samples):
            for name, scope in scopes.items():
                with times[name].sample():
                    await scope.sh(f"echo {number} > step")
    for name in list(starts)[1:]:
        table.within(name, times[name], "the step alone", times["none"])


def memory_in_use() -> int:
    """The proportional set size of this process and all below it, and the kernel's own memory, in bytes."""

    def fields(path: str, *names: str) -> int:
        lines = (line.split() for line in Path(path).read_text().splitlines())
        return sum(int(words[1]) * 1024 for words in lines if words[0].rstrip(":") in names)

    family, total = [os.getpid()], 0
    for pid in family:
        with suppress(FileNotFoundError, ProcessLookupError):  # An idle sandbox may end at any time.
            total += fields(f"/proc/{pid}/smaps_rollup", "Pss")
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(FileNotFoundError, ProcessLookupError):  # So may a thread.
                    family += [int(child) for child in children.read_text().split()]
    return total + fields("/proc/meminfo", "Slab", "KernelStack", "PageTables", "Percpu")


async def footprint(table: Table, scratch: Path, args: Namespace) -> None:
    project, count = make_project(scratch / "project", 100), 200
    async with sp.open(project, branch="main"):
        pass
    disk = store_bytes(project)
    async with sp.open(project, branch="main") as root:
        await root.sh("true")
        await asyncio.sleep(2)
        memory = memory_in_use()
        for _ in range(count):
            await (await root.fork()).sh("head -c 10240 /dev/urandom > data")
        await asyncio.sleep(2)
        megabytes = (memory_in_use() - memory) / count / 1e6
    kilobytes = (store_bytes(project) - disk) / count / 1e3
    table.row(
        "Disk for a fork that writes 10 KB", f"{kilobytes:.1f} KB", "", "", "at most 40 KB", kilobytes <= 40
    )
    table.row("Memory for an idle fork", f"{megabytes:.2f} MB", "", "", "at most 3 MB", megabytes <= 3)
