"""Opening a store in the browser, and showing what is large."""

import random
import time
from argparse import Namespace
from pathlib import Path

from common import Table, Times, make_project

import shepherd as sp
from shepherd.trace import events

_DRAWN = """() => ['#graph[aria-busy=false] .dot', '#rows [aria-current]', '#heading h2', '#pane:not([aria-busy])']
    .every((part) => document.querySelector(part))"""
_WATCH = """() => {
    window.longest = 0;
    let last = performance.now();
    setInterval(() => {
        window.longest = Math.max(window.longest, performance.now() - last);
        last = performance.now();
    }, 10);
}"""


async def _make_store(project: Path, branches: int, steps: int) -> Path:
    """Each branch starts at a random commit of an earlier one, and has commands with a few lines of output."""
    async with sp.open(make_project(project, 100)):
        pass
    draw = random.Random(0)
    with sp.Store(project) as store, store.graph.database.transaction():
        made = [store.commit("main")]
        for number in range(branches):
            head, parent = draw.choice(made), store.refs.all()[0].name
            row = store.refs.create(f"b{number}", "", head.seq, {"from": parent})
            for _ in range(steps // 2):
                at, output = str(head.index + 1), f"{draw.getrandbits(256):x}\n" * 5
                for event in (
                    events.ShellIntent(f"make {number}", at=at),
                    events.ShellOutcome(0, output, at=at),
                ):
                    made.append(head := store.graph.append(head, event, branch=row.id))
    return project


@sp.task
async def work() -> str:
    """Work."""


async def _make_run(project: Path, turns: int) -> Path:
    """The built-in agent, with a scripted model. Each turn says something, and its command changes a file."""

    def reply(request: sp.Request) -> object:
        command = sp.ScriptedModel.call("bash", command=f"seq {request.turn} {request.turn + 20} | tee notes")
        return [f"This is turn {request.turn}.", command] if request.turn < turns - 1 else "Done."

    async with sp.open(make_project(project, 100), model=sp.ScriptedModel(reply)) as root:
        await root.run(work.options(max_turns=turns))
    return project


async def opening(table: Table, scratch: Path, args: Namespace) -> None:
    from browser import chromium, ui

    shapes = {"small": (5, 200), "wide": (500, 200)}
    projects = {name: await _make_store(scratch / name, *shape) for name, shape in shapes.items()}
    projects |= {
        name: await _make_run(scratch / name, turns) for name, turns in (("short", 10), ("long", 1000))
    }
    whole, page_alone = ({name: Times() for name in projects} for _ in range(2))
    async with chromium() as page:
        for _ in range(9):
            for name, project in projects.items():
                await page.goto("about:blank")
                started = time.perf_counter()
                with ui(project) as link:
                    with page_alone[name].sample():
                        await page.goto(link)
                        await page.wait_for_function(_DRAWN)
                    whole[name].append(time.perf_counter() - started)
        for title, times in (("`shepherd ui` until drawn", whole), ("The page's part of that", page_alone)):
            table.within(
                f"{title}, 100,000 commits in 500 branches", times["wide"], "1,000 in 5", times["small"], 2
            )
            table.within(f"{title}, a run of 1,000 turns", times["long"], "10 turns", times["short"], 2)

        async with sp.open(projects["small"], branch="main", limits=sp.Limits(output=60_000_000)) as root:
            await (await root.fork(name="output")).sh("seq 9000000 | head -c 50M")
            await (await root.fork(name="binary")).sh("head -c 50M /dev/urandom > blob")
        with ui(projects["small"]) as link:
            await page.goto(f"{link}#main")
            await page.wait_for_function(_DRAWN)
            await page.evaluate(_WATCH)
            for name, text in (("output", "52,428,800"), ("binary", "Binary files")):
                await page.evaluate("window.longest = 0")
                with (shown := Times()).sample():
                    await page.goto(f"{link}#{name}")
                    await page.get_by_text(text).wait_for()
                await page.wait_for_timeout(500)
                longest = await page.evaluate("window.longest")
                what = "A 50 MB output" if name == "output" else "A 50 MB binary file"
                result = f"the page's longest pause: {longest:.0f} ms"
                table.row(f"{what}, until shown", shown, "", result, "no pause of 500 ms", longest < 500)
