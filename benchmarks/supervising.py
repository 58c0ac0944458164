"""What a supervisor costs ten workers, and how soon it knows of a conflict. The workers' model is scripted."""

import asyncio
from argparse import Namespace
from collections.abc import Callable
from functools import partial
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


def clashing(number: int, turn: int, *, lasting: bool) -> str:
    """At each turn, one worker also changes a line that the next has changed. Unless `lasting`, it then undoes that."""
    steal = f"; sed -i '{(number + 1) % WORKERS * 30 + 1}s/$/ stolen/' shared"
    undo = "; sed -i 's/ stolen//' shared"
    return apart(number, turn) + steal * (number == turn > 0) + undo * (number < turn and not lasting)


async def conflict_delays(project: Path, workers: dict[str, sp.Task], lasting: bool) -> Times:
    delays = Times()
    for _ in range(3):
        async with sp.open(project, model=model(partial(clashing, lasting=lasting))) as root:
            report = await supervise(root, workers, check=CHECK, policy="none")
            told = [commit for commit in root.log() if getattr(commit.event, "name", "") == "found"]
        with sp.Store(project) as store:
            for finding, commit in zip(report.findings, told, strict=True):
                step = store.commit(f"{report.workers[finding.worker].branch}@{finding.step}")
                delays.append(commit.time - step.time)
    return delays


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
    alone, watched = Times(), Times()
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
    for lasting, name in enumerate(
        ("From a step to knowing of its conflict", "The same, as nine unresolved ones pile up")
    ):
        delays = await conflict_delays(project, workers, bool(lasting))
        slowest = f"the slowest of {len(delays)}: {max(delays) * 1000:.0f} ms"
        table.row(name, delays, "", slowest, "at most 100 ms", max(delays) <= 0.1)
