"""What a supervisor costs ten workers, and how soon it knows of a conflict. The workers' model is scripted."""

import asyncio
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from common import Table, Times, make_project

import shepherd as sp
from shepherd.meta import supervise

WORKERS, TURNS = 10, 10
CHECK = "grep -rq . d0"


@sp.task
async def work(number: str) -> str:
    """Edit."""


def model(edit: Callable[[int, int], str]) -> sp.ScriptedModel:
    """It takes 1 s a turn. `edit` gives the command of a worker at a turn."""

    async def script(request: sp.Request) -> object:
        await asyncio.sleep(1)
        number = int(request.messages[1].content.split()[2])
        return (
            sp.ScriptedModel.call("bash", command=edit(number, request.turn))
            if request.turn < TURNS
            else "Done."
        )

    return sp.ScriptedModel(script)


def apart(number: int, turn: int) -> str:
    """All work in the same file, each on lines of its own, and each in files of its own too."""
    return f"sed -i '{number * 30 + turn + 1}s/$/ by {number}/' shared; echo {turn} >> own{number}"


def clashing(number: int, turn: int) -> str:
    """At each turn, one worker also changes a line that the next one has changed already."""
    stolen = f"; sed -i '{(number + 1) % WORKERS * 30 + 1}s/$/ stolen/' shared"
    return apart(number, turn) + stolen * (number == turn > 0)


async def unsupervised(root: sp.Scope, workers: dict[str, sp.Task]) -> None:
    forks = [await root.fork() for _ in workers]
    await asyncio.gather(*(fork.run(task) for fork, task in zip(forks, workers.values(), strict=True)))
    for fork in forks:
        await root.merge(fork)
    assert (await root.sh(CHECK)).exit_code == 0


async def ten_workers(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 1000)
    (project / "shared").write_text("".join(f"line {n}\n" for n in range(WORKERS * 30)))
    workers = {f"w{number}": work.bind(str(number)) for number in range(WORKERS)}
    alone, watched, delays = Times(), Times(), Times()
    for _ in range(3):
        async with sp.open(project, model=model(apart)) as root:
            with alone.sample():
                await unsupervised(root, workers)
        async with sp.open(project, model=model(apart)) as root:
            with watched.sample():
                report = await supervise(root, workers, check=CHECK)
            assert report.merged and not report.findings
    table.within(
        "Ten supervised workers with no conflict", watched, "unsupervised, merged at the end", alone, 1.05
    )
    for _ in range(2):
        async with sp.open(project, model=model(clashing)) as root:
            await supervise(root, workers, check=CHECK, policy="none")
            told = [commit for commit in root.log() if getattr(commit.event, "name", "") == "found"]
        with sp.Store(project) as store:
            branches = {
                name: store.log(branch) for branch in store.branches() for name in [branch.split("-")[0]]
            }
            for commit in told:
                finding = commit.event.args["finding"]
                delays.append(commit.time - branches[finding["worker"]][finding["step"]].time)
    slowest = f"{len(delays)} conflicts, the slowest {max(delays) * 1000:.0f} ms"
    table.row(
        "From a step to knowing of its conflict", delays, "", slowest, "at most 100 ms", max(delays) <= 0.1
    )
