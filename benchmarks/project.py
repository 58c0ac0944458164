"""Everyday steps on a real project, given with --project: a Git repository that has Python files and a node_modules.

The project itself is only read. Each group works on a copy.
"""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from unittest import mock

import peers
from blake3 import blake3
from common import Table, Times, run, store_bytes
from forks import PAUSE, forks_and_reverts

import shepherd as sp
from shepherd.trace.storage import cache

FIND = ("find", ".", "-size", "+999G")
"""It has to stat each file, and prints none."""
TOOLS = {
    "`git status`": ("git status --short", 1.5),
    "`grep -r`": ("grep -rc 'no such words anywhere' . > /dev/null; true", 1.2),
    "`compileall`": (r"python3 -m compileall -qqf -x '/(\.venv|node_modules|tests)/' .; true", 1.2),
}


def quiet() -> None:
    """Earlier work must not be written out during a measurement."""
    os.sync()
    time.sleep(0.5)


def timed(times: Times, *command: object, cwd: Path | None = None) -> None:
    with times.sample():
        subprocess.run([str(word) for word in command], cwd=cwd, check=True, stdout=subprocess.DEVNULL)


async def step(times: Times, scope: sp.Scope, command: str) -> None:
    with times.sample():
        done = await scope.sh(command)
    assert done.exit_code == 0, done.stderr


async def opening(times: Times, project: Path, **settings: object) -> None:
    """The time until a command has answered."""
    start = time.perf_counter()
    async with sp.open(project, **settings) as scope:
        assert (await scope.sh("true")).exit_code == 0
        times.append(time.perf_counter() - start)


async def imports(table: Table, source: Path, scratch: Path) -> Path:
    """Returns a copy of the project, with a store that has the branch `main`."""
    copies, first, again, rebooted, finds = Times(), Times(), Times(), Times(), Times()
    run("tar", "cf", "/dev/zero", "-C", source, ".")  # Into the page cache.
    for number in range(3):
        project = scratch / f"copy{number}"
        quiet()
        timed(copies, "cp", "-a", source, project)
        quiet()
        await opening(first, project, branch="main")
    table.within("First import, until a command has answered", first, "`cp -a`", copies, 1)
    quiet()
    for _ in range(9):
        await opening(again, project)
        timed(finds, *FIND, cwd=project)
    table.within("Opening it again, unchanged", again, "a `find` that stats each file", finds, 1.5)
    for number in range(3):
        with mock.patch.object(cache, "boot_id", return_value=f"boot {number}"), rebooted.sample():
            async with sp.open(project, branch="main") as root:
                assert (await (await root.fork()).sh("true")).exit_code == 0
    table.within("The first fork after a reboot", rebooted, "`cp -a`", copies, 0.1)
    return project


async def forks(table: Table, project: Path, args: Namespace) -> None:
    quiet()
    theirs = peers.docker(args.image, project, 20) if args.image else (None, None)
    cases = [("", None, 130), *([(" in an image", args.image, 80)] if args.image else [])]
    os.environ["SHEPHERD_BUILDER"] = "docker"
    for where, image, target in cases:
        async with sp.open(project, image=image) as root:
            quiet()
            head, past, back = await forks_and_reverts(root, args.samples)
        table.faster(f"Fork at the head{where}", head, "Docker", theirs[0], target)
        table.faster(f"Fork at a past commit{where}", past, "Docker", theirs[0], target)
        table.faster(f"Revert{where}", back, "Docker", theirs[1], target)


async def steps(table: Table, project: Path, args: Namespace) -> None:
    async with sp.open(project) as root:
        crowded = await root.fork()
        await crowded.sh("sleep 3000 &")
        await crowded.sh("mkdir many; cd many; seq 20000 | xargs touch; cd ..")
        quiet()
        nothing, writes, beside, bare = Times(), Times(), Times(), Times()
        for number in range(args.samples * 2):
            await asyncio.sleep(PAUSE)
            await step(nothing, root, "true")
            await asyncio.sleep(PAUSE)
            await step(writes, root, f"echo {number} > step")
            await asyncio.sleep(PAUSE)
            await step(beside, crowded, f"echo {number} > step")
            await asyncio.sleep(PAUSE)
            timed(bare, "/bin/bash", "-c", "true")
    table.within("A recorded `true`", nothing, "`bash -c true`", bare, 1.5)
    table.within("A step that writes a file", writes, "`bash -c true`", bare, 3)
    table.within("The same beside a process, after 20,000 files were written", beside, "alone", writes, 2)


async def tools(table: Table, project: Path, outside: Path) -> None:
    async with sp.open(project) as root:
        for name, (command, target) in TOOLS.items():
            ours, theirs = Times(), Times()
            for number in range(6):  # An edit comes before each, as in an agent's work.
                await root.sh(f"echo {number} > step")
                await step(ours, root, command)
                timed(theirs, "bash", "-c", command, cwd=outside)
            table.within(name, Times(ours[1:]), "outside", Times(theirs[1:]), target)
            table.within(f"{name}, the first time", Times(ours[:1]), "outside", Times(theirs[:1]))


async def moving(table: Table, project: Path, scratch: Path) -> None:
    moves, copies = Times(), Times()
    async with sp.open(project) as root:
        quiet()
        timed(copies, "cp", "-a", project / "node_modules", scratch / "modules")
        quiet()
        await step(moves, root, "mv node_modules old")
    table.within("`mv node_modules old`", moves, "`cp -a` of that directory", copies, 0.25)


async def merging(table: Table, project: Path) -> None:
    edits, merges = Times(), Times()
    sources = "git ls-files -z '*.py' | xargs -0 sh -c 'find \"$@\" -size +3' - | head -700"
    async with sp.open(project) as root:
        await root.sh(f"mkdir package; {sources} | xargs cp --parents -t package")
        for _ in range(5):
            ours, theirs = await root.fork(), await root.fork()
            await step(edits, theirs, "find package -type f | xargs sed -i '1i # moved'; mv package renamed")
            await ours.sh("for f in $(find package -type f | sed -n '1~35p'); do echo '# more' >> $f; done")
            with merges.sample():
                await ours.merge(theirs)
                await ours.sh("true")
            done = await ours.sh("grep -rlx '# moved' renamed | wc -l; grep -rlx '# more' renamed | wc -l")
            assert done.stdout.split() == ["700", "20"]
    table.within("Merging a renamed package of 700 edited files", merges, "making those edits", edits, 1)


async def database(table: Table, project: Path) -> None:
    file, updates, hashes = project / "large.db", Times(), Times()
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("CREATE TABLE rows (data BLOB)")
        db.executemany("INSERT INTO rows VALUES (randomblob(1000))", [()] * 1_000_000)
    update = "import sqlite3; db = sqlite3.connect('large.db'); db.execute('UPDATE rows SET data = 1 WHERE rowid = %d')"
    async with sp.open(project) as root:
        await root.sh("true")
        quiet()
        before = store_bytes(project)
        for number in range(5):
            await step(updates, root, f'python3 -c "{update % (number * 200_000 + 1)}; db.commit()"')
            with hashes.sample(), file.open("rb") as data:
                hasher = blake3()
                while piece := data.read(1 << 20):
                    hasher.update(piece)
        gigabytes = (store_bytes(project) - before) / 1e9
    file.unlink()
    name = "Updating one row of a 1 GB SQLite file, from the second time on"
    table.within(name, Times(updates[1:]), "hashing the file", hashes, 2)
    table.row(
        "Disk after five such steps", f"{gigabytes:.2f} GB more", "", "", "at most 1.2 GB", gigabytes <= 1.2
    )


def command_line(table: Table, project: Path) -> None:
    ours, theirs, program = Times(), Times(), [sys.executable, "-m", "shepherd"]
    program = (
        [found] if (found := shutil.which("shepherd", path=os.path.dirname(sys.executable))) else program
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for number in range(21):
        with ours.sample():
            run(*program, "fork", "main", f"typed{number}", cwd=project)
            run(*program, "exec", f"typed{number}", "--", "true", cwd=project)
        timed(theirs, sys.executable, "-c", "import asyncio")
    label = "`python -c 'import asyncio'`"
    table.within("`shepherd fork` and then `shepherd exec`", Times(ours[1:]), label, Times(theirs[1:]), 2.5)


async def portable(table: Table, project: Path) -> None:
    ours, finds = Times(), Times()
    async with sp.open(project, backend="portable") as root:
        quiet()
        for number in range(11):
            await step(ours, root, f"echo {number} > step")
            timed(finds, *FIND, cwd=project)
    table.within("A step on `portable`", Times(ours[2:]), "that `find`", finds, 1.2)


async def footprint(table: Table, project: Path) -> None:
    count = 200
    await opening(Times(), project, branch="main")
    before = store_bytes(project)
    async with sp.open(project, branch="main") as root:
        for _ in range(count):
            await (await root.fork()).sh("head -c 10240 /dev/urandom > data")
    kilobytes = (store_bytes(project) - before) / count / 1e3
    table.row(
        "Disk for a fork that writes 10 KB", f"{kilobytes:.1f} KB", "", "", "at most 20 KB", kilobytes <= 20
    )


async def everyday(table: Table, scratch: Path, args: Namespace) -> None:
    if not args.project:
        return
    project = await imports(table, Path(args.project), scratch)
    await footprint(table, project)
    await forks(table, project, args)
    await steps(table, project, args)
    command_line(table, project)
    await tools(table, project, scratch / "copy0")
    await merging(table, project)
    await moving(table, project, scratch)
    await portable(table, project)
    await database(table, project)
