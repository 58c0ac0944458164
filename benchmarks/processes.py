"""Forks of a live process, timed until it has answered a request."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from common import Table, Times, make_project, run, store_bytes

import shepherd as sp

_SERVER = """
import os, socket, sys
state = bytearray(os.urandom(1 << 20)) * int(sys.argv[1])
server = socket.create_server(("127.0.0.1", 8000))
for count in range(1, 1 << 60):
    with server.accept()[0] as client:
        if client.recv(9).startswith(b"change"):
            at = count % int(sys.argv[1]) << 20
            state[at : at + (1 << 20)] = os.urandom(1 << 20)
        client.sendall(b"%d\\n" % count)
"""
# CRIU needs a PID namespace and a network of its own, and a process that leads its session.
_WITH_CRIU = """
ip link set lo up
exec 2> criu.log
export XDG_RUNTIME_DIR=$PWD  # Where it keeps what it has learnt of the kernel.
setsid {start} < /dev/null &> /dev/null & pid=$!
until ({ask}) &> /dev/null; do sleep 0.01; done
options="-D images --unprivileged --network-lock skip --tcp-close --file-locks --manage-cgroups=ignore"
for _ in 1 2 3 4 5 6 7; do
    rm -rf images; mkdir images; before=$EPOCHREALTIME
    criu dump -t $pid $options
    while test -e /proc/$pid; do wait $pid || true; done 2> /dev/null
    criu restore -d $options
    ({ask}) > /dev/null
    echo $before $EPOCHREALTIME
done
"""


def _ask(word: str = "count") -> str:
    return f"exec 3<>/dev/tcp/127.0.0.1/8000 && echo {word} >&3 && read -r n <&3 && echo $n"


def _start(megabytes: int) -> str:
    return f"{sys.executable} -S server.py {megabytes}"


async def _serve(scope: sp.Scope, megabytes: int) -> None:
    await scope.sh(f"{_start(megabytes)} & until ({_ask()}) 2> /dev/null; do sleep 0.01; done")
    await scope.sh("true")  # It waits for the image to be written.


async def _fork(root: sp.Scope, times: Times, expected: str = "2\n") -> None:
    await asyncio.sleep(0.05)
    with times.sample():
        fork = await root.fork()
        answer = await fork.sh(_ask())
    assert answer.stdout == expected, answer
    await fork.discard()


def _bash(times: Times) -> None:
    with times.sample():
        subprocess.run(["bash", "-c", "true"], check=True)


def _criu(project: Path) -> Times:
    script = _WITH_CRIU.format(start=_start(200), ask=_ask())
    lines = run("unshare", "-Urnpf", "--mount-proc", "bash", "-ec", script, cwd=project).splitlines()
    return Times(float(after) - float(before) for before, after in map(str.split, lines))


async def _rebuilding(project: Path) -> Times:
    times = Times()
    async with sp.open(project, processes="restart") as root:
        await _serve(root, 200)
        for _ in range(7):
            await _fork(root, times, "1\n")
    return times


def _memory_of_descendants() -> int:
    """The proportional set size of all that this process has started, and their page tables."""
    total, pids = 0, [os.getpid()]
    for pid in pids:
        for task in Path(f"/proc/{pid}/task").iterdir():
            pids += map(int, (task / "children").read_text().split())
    for pid in pids[1:]:
        lines = [
            line
            for name in ("smaps_rollup", "status")
            for line in Path(f"/proc/{pid}/{name}").read_text().splitlines()
        ]
        total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss:", "VmPTE:")))
    return total


async def _speed(table: Table, project: Path, args: Namespace) -> None:
    small, large, cold, after_change, bash = (Times() for _ in range(5))
    async with sp.open(project) as root, sp.open(project) as other:
        await _serve(root, 200)
        await _serve(other, 1024)
        await _fork(root, cold)
        await _fork(other, Times())
        for _ in range(args.samples):
            await _fork(root, small)
            await _fork(other, large)
            _bash(bash)
        for _ in range(7):
            count = int((await root.sh(_ask("change"))).stdout)
            await _fork(root, after_change, f"{count + 1}\n")
    table.within("Warm fork of a process with 200 MB", small, "`bash -c true`", bash, 16)
    table.within("The first fork in a session", cold, "a warm one", small)
    table.within("Warm fork with 1 GB", large, "200 MB", small, 2)
    if shutil.which("criu"):
        criu = _criu(project)
        table.faster("Warm fork with 200 MB", small, "CRIU's dump and restore", criu, 8)
        table.faster("Fork after a step that changed 1 MB", after_change, "CRIU's dump and restore", criu)
    rebuilding = await _rebuilding(project)
    table.faster(
        "Warm fork with 200 MB", small, "starting it again", rebuilding, 0 if shutil.which("criu") else 8
    )
    table.faster("Fork after a step that changed 1 MB", after_change, "starting it again", rebuilding)


async def _overhead(table: Table, project: Path, args: Namespace) -> None:
    beside, alone, beside_at_once, alone_at_once, keeping, restarting = (Times() for _ in range(6))
    async with sp.open(project) as root, sp.open(project, processes="restart") as plain:
        serving = await root.fork()
        await _serve(serving, 200)
        for _ in range(2 * args.samples):
            for scope, times in ((serving, beside), (root, alone)):
                await asyncio.sleep(0.01)
                with times.sample():
                    await scope.sh("true")
        for _ in range(args.samples // 5):
            for scope, times in ((serving, beside_at_once), (root, alone_at_once)):
                for _ in range(10):
                    with times.sample():
                        await scope.sh("true")
        for _ in range(2 * args.samples):
            for scope, times in ((root, keeping), (plain, restarting)):
                await asyncio.sleep(0.02)
                with times.sample():
                    await (fork := await scope.fork()).sh("true")
                await fork.discard()
    table.within("A step beside an idle process with 200 MB", beside, "the step alone", alone, 1.5)
    table.within("The same with no pause between steps", beside_at_once, "the step alone", alone_at_once)
    table.within("A fork with no process", keeping, '`processes="restart"`', restarting)


async def _footprint(table: Table, project: Path) -> None:
    async with sp.open(project) as root:
        await root.sh("true")
        empty = store_bytes(project)
        await _serve(root, 200)
        whole = store_bytes(project) - empty
        for _ in range(100):
            await root.sh(_ask("change"))
        await root.close()
        ratio = (used := store_bytes(project) - empty) / whole
        name = "Disk for 100 steps that each change 1 MB of 200"
        table.row(
            name,
            f"{used / 1e6:.0f} MB",
            f"one image: {whole / 1e6:.0f} MB",
            f"{ratio:.2f}x",
            "at most 2x",
            ratio <= 2,
        )
        sizes = []
        for count in (1, 49):
            for _ in range(count):
                await (await root.fork()).sh(_ask())
            time.sleep(0.5)
            sizes.append(_memory_of_descendants())
    one, fifty = (f"{size / 1e6:.0f} MB" for size in sizes)
    ratio = sizes[1] / sizes[0]
    table.row(
        "Memory of 50 idle forks of it", fifty, f"one: {one}", f"{ratio:.2f}x", "at most 3x", ratio <= 3
    )


async def forking(table: Table, scratch: Path, args: Namespace) -> None:
    projects = [make_project(scratch / name, 100) for name in ("speed", "overhead", "footprint")]
    for project in projects:
        (project / "server.py").write_text(_SERVER)
    await _overhead(table, projects[1], args)
    await _speed(table, projects[0], args)
    await _footprint(table, projects[2])
