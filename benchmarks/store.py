"""Importing, recording, merging, resuming, and starting the command."""

import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from common import GIT, Table, Times, make_project, run, store_bytes

import shepherd as sp

_RECORDER = """
import asyncio, os, sys, time, shepherd as sp

@sp.tool(tier=sys.argv[1])
async def step(n: int) -> int:
    return n

@sp.task
async def record(calls: int) -> None:
    start = time.perf_counter()
    for n in range(calls):
        await step(n)
    print(time.perf_counter() - start, flush=True)
    os.kill(os.getpid(), 9)

async def main():
    async with sp.open(branch=sys.argv[1]) as scope:
        await scope.run(record, int(sys.argv[2]))

asyncio.run(main())
"""


async def importing(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 20_000)
    first, add, again, status = Times(), Times(), Times(), Times()
    for number in range(5):
        store, git = scratch / f"store{number}", (*GIT, f"--git-dir={scratch}/git{number}", "--work-tree=.")
        run(*git, "init", "-q", cwd=project)
        os.sync()
        with first.sample():
            async with sp.open(project, store=store) as scope:
                await scope.sh("true")
        os.sync()
        with add.sample():
            run(*git, "add", "-A", cwd=project)
    run(*git, "commit", "-qm", "Start", cwd=project)
    os.sync()
    for _ in range(20):
        with again.sample():
            async with sp.open(project, store=store) as scope:
                await scope.sh("true")
        with status.sample():
            run(*git, "status", cwd=project)
    table.within("First import of 20,000 files", first, "`git add -A`", add, 1.5)
    table.within("Opening them again, unchanged", again, "`git status`", status, 5)


async def recording(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 100)
    for tier, calls, target in (("reversible", 10_000, 5000), ("irreversible", 1000, 0)):
        done = subprocess.run(
            [sys.executable, "-c", _RECORDER, tier, str(calls)], cwd=project, stdout=subprocess.PIPE
        )
        with sp.Store(project) as store:
            survived = sum(commit.event.kind.startswith("tool.") for commit in store.log(tier))
        assert (done.returncode, survived) == (-9, 2 * calls)
        rate, goal = survived / float(done.stdout), f"at least {target:,}/s" if target else ""
        table.row(
            f"Events of {tier} tools that survive `kill -9`", f"{rate:,.0f}/s", "", "", goal, rate >= target
        )


async def merging(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 20_000)
    copy = Path(shutil.copytree(project, scratch / "git"))
    files = " ".join(f"d{number * 19}/f{number * 1900}.txt" for number in range(10))
    for words in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Start")):
        run(*GIT, *words, cwd=copy)
    ours, theirs = Times(), Times()
    async with sp.open(project) as root:
        for number in range(20):
            edits = [f"sed -i '{line}s/.*/edit {number}/' {files}" for line in (3, 30)]
            child = await root.fork()
            await child.sh(edits[0])
            await root.sh(edits[1])
            with ours.sample():
                report = await root.merge(child)
                await root.sh("true")
            assert len(report.paths) == 10
            for checkout, edit in zip((("-B", "side"), ("main",)), edits, strict=True):
                run(*GIT, "checkout", "-q", *checkout, cwd=copy)
                run("bash", "-c", edit, cwd=copy)
                run(*GIT, "commit", "-qam", "Edit", cwd=copy)
            with theirs.sample():
                run(*GIT, "merge", "side", "-m", "Merge", cwd=copy)
    table.within("Merge of 10 files, changed on both sides, among 20,000", ours, "`git merge`", theirs, 1)


@sp.task
async def trivial(steps: int) -> None:
    for step in range(steps):
        await sp.sh(f"true {step}")


async def resuming(table: Table, scratch: Path, args: Namespace) -> None:
    figures = {}
    for steps in (1000, 10_000):
        project, running, resumed = make_project(scratch / str(steps), 100), Times(), Times()
        async with sp.open(project, branch="run"):
            pass
        empty = store_bytes(project)
        async with sp.open(project, branch="run") as root:
            with running.sample():
                await root.run(trivial, steps)
        stored = store_bytes(project) - empty
        for _ in range(5):
            async with sp.open(project, branch="run") as root:  # Nothing of the run is in memory.
                with resumed.sample():
                    await (await root.fork("run@-3")).resume()
        figures[steps] = running, resumed, stored
    table.faster(
        "Resuming at the end of 1,000 commands", figures[1000][1], "running them", figures[1000][0], 10
    )
    for index, name in enumerate(("Running", "Resuming")):
        table.within(f"{name} 10,000 commands", figures[10_000][index], "1,000", figures[1000][index])
    small, large = (figures[steps][2] for steps in figures)
    table.row(
        "Storing 10,000 commands",
        f"{large / 1e6:.2f} MB",
        f"1,000: {small / 1e6:.2f} MB",
        f"{large / small:.2f}x",
    )


async def starting(table: Table, scratch: Path, args: Namespace) -> None:
    project, ours = make_project(scratch / "project", 100), Path(sys.executable).with_name("shepherd")
    async with sp.open(project, branch="run") as root:
        await root.run(trivial, 50)
    commands = {"--help": (ours, "--help"), "log": (ours, "log", "run")}
    commands |= {"peer": (args.peer / "bin" / "shepherd", "--help")} if args.peer else {}
    times = {name: Times() for name in commands}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for command in commands.values():
        run(*command, cwd=project)
    for _ in range(30):
        for name, command in commands.items():
            time.sleep(0.01)
            with times[name].sample():
                run(*command, cwd=project)
    for name in ("--help", "log"):
        table.faster(f"`shepherd {name}`", times[name], "`shepherd-ai`'s `--help`", times.get("peer"), 4)
