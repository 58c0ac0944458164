"""Forks and reverts of whole root filesystems, against Docker on the same images."""

import os
from argparse import Namespace
from contextlib import AsyncExitStack
from pathlib import Path

import peers
from common import Table, Times, make_project, run
from forks import fork_once, revert_once

import shepherd as sp


async def sizes(table: Table, scratch: Path, args: Namespace) -> None:
    if not args.sizes:
        return
    os.environ["SHEPHERD_BUILDER"] = "docker"
    project = make_project(scratch / "project", 100)
    scopes, docker, labels = {}, {}, {}
    forks, reverts = ({name: Times() for name in args.sizes} for _ in range(2))
    async with AsyncExitStack() as stack:
        for number, name in enumerate(args.sizes):
            labels[name] = (
                f"{int(run('docker', 'image', 'inspect', '--format={{.Size}}', name)) / 1e6:,.0f} MB"
            )
            opening = Times()
            with opening.sample():
                opened = sp.open(project, image=name, store=scratch / f"store{number}")
                scopes[name] = await stack.enter_async_context(opened)
            table.row(f"First import of an image of {labels[name]}", f"{opening.median:.1f} s", "", "")
        os.sync()
        for name in args.sizes:
            docker[name] = peers.docker(name, project, 20)
        steps: dict[str, list[sp.Commit]] = {name: [] for name in scopes}
        for number in range(args.samples):
            for name, scope in scopes.items():
                await scope.sh(f"echo {number} > step")
                steps[name].append(scope.head)
                await fork_once(forks[name], scope)
        for number in reversed(range(args.samples - 1)):
            for name, scope in scopes.items():
                await revert_once(reverts[name], scope, steps[name][number])
    for column, (what, times) in enumerate((("Fork", forks), ("Revert", reverts))):
        for name in scopes:
            table.faster(f"{what}, image of {labels[name]}", times[name], "Docker", docker[name][column], 50)
        fastest, *_, slowest = sorted([*times.values()] * 2, key=lambda each: each.median)
        table.within(f"{what}, the slowest of those images", slowest, "the fastest", fastest, 1.3)
