"""How costs grow with ten times the files of --project, with 10,000 steps, and with 5,000 open scopes."""

import asyncio
import os
import sys
from argparse import Namespace
from contextlib import AsyncExitStack
from pathlib import Path

from common import Table, Times, run
from forks import PAUSE, fork_once, memory_in_use
from project import quiet, step

import shepherd as sp

_IMPORT = """
import asyncio, resource, time, shepherd as sp
async def main():
    start = time.perf_counter()
    async with sp.open(".", branch="main") as root:
        await root.sh("true")
        print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
asyncio.run(main())
"""
_SCOPES = 5000


async def growing(table: Table, scratch: Path, args: Namespace) -> None:
    if not args.project:
        return
    single, tenfold = scratch / "single", scratch / "tenfold"
    run("cp", "-a", args.project, single)
    tenfold.mkdir()
    for number in range(10):
        run("cp", "-al", single, tenfold / str(number))
    imports = []
    for project in (single, tenfold):
        quiet()
        imports.append([float(word) for word in run(sys.executable, "-c", _IMPORT, cwd=project).split()])
    for (name, unit), small, large in zip((("time", "s"), ("memory", "MB")), *imports, strict=True):
        figures = f"{large:,.0f} {unit}", f"the project: {small:,.0f} {unit}", f"{large / small:.1f}x"
        table.row(
            f"The import's {name}, with ten times the files", *figures, "at most 10x", large <= 10 * small
        )
    async with AsyncExitStack() as stack:
        root, large_root = [
            await stack.enter_async_context(sp.open(each, branch="main")) for each in (single, tenfold)
        ]
        scopes = {
            "": await root.fork(),
            "with ten times the files": large_root,
            "10,000 steps deep": await root.fork(),
        }
        for number in range(10_000):
            await scopes["10,000 steps deep"].sh(f"echo {number} > step{number % 100}")
        quiet()
        forks, steps = ({name: Times() for name in scopes} for _ in range(2))
        for number in range(args.samples):
            for name, scope in scopes.items():
                await asyncio.sleep(PAUSE)
                await step(steps[name], scope, f"echo {number} > step")
                await fork_once(forks[name], scope)
        for name in list(scopes)[1:]:
            table.within(f"A fork {name}", forks[name], "the project", forks[""], 1.5)
            table.within(f"A step {name}", steps[name], "the project", steps[""], 1.5)
        await idle(table, root)


async def idle(table: Table, root: sp.Scope) -> None:
    before, scopes = memory_in_use(), []
    for number in range(_SCOPES):
        scopes.append(await root.fork())
        await scopes[-1].sh(f"echo {number} > number")
    megabytes, descriptors = (memory_in_use() - before) / 1e6, len(os.listdir("/proc/self/fd"))
    right = sum(
        [(await scope.sh("cat number")).stdout == f"{number}\n" for number, scope in enumerate(scopes)]
    )
    used = f"{megabytes:,.0f} MB, {descriptors} descriptors"
    table.row(
        f"{_SCOPES:,} idle scopes at once", used, "", f"{right:,} answered rightly", "all", right == _SCOPES
    )
