"""Compensation, irreversible tools and approval."""

import pytest
from helpers import cli, commits, write

import shepherd as sp

world = []


@pytest.fixture(autouse=True)
def forget():
    world.clear()


async def cancel(name: str, result: str):
    if name == "stuck":
        raise ConnectionError("the office is closed")
    world.append(f"cancel {name} {result}")


@sp.tool(compensate=cancel)
async def book(name: str) -> str:
    world.append(f"book {name}")
    return name.upper()


@sp.tool
async def send(text: str) -> None:
    world.append(f"send {text}")


@sp.task
async def trip() -> None:
    await book("train")
    await send("hello")
    await book("hotel")


async def test_revert_compensates_in_reverse_once_and_reports_the_rest(root):
    start = root.head
    await root.run(trip)
    world.clear()
    report = await root.revert(start)
    assert world == ["cancel hotel HOTEL", "cancel train TRAIN"]
    assert [(effect.name, effect.args) for effect in report.irreversible] == [("send", {"text": "hello"})]
    back = await root.revert(report.previous)
    assert len(back.already_compensated) == 2
    await root.discard()
    assert len(world) == 2


async def test_nothing_is_compensated_while_another_branch_includes_it(root):
    worker = await root.fork()
    await worker.emit(book("train"))
    descendant, merger = await worker.fork(), await root.fork()
    await merger.merge(worker)
    for scope in (worker, descendant):
        assert (await scope.discard()).compensated == []
    assert len((await merger.discard()).compensated) == 1
    assert world == ["book train", "cancel train TRAIN"]


async def test_equal_commits_are_separate_executions(root):
    twins = [await root.fork(), await root.fork()]
    for twin in twins:
        await twin.emit(book("train"))
    assert twins[0].head == twins[1].head
    for count, twin in enumerate(twins, 1):
        await twin.discard()
        assert world.count("cancel train TRAIN") == count


async def test_a_failing_compensation_is_reported_and_the_rest_run(root):
    fork = await root.fork()
    for name in ("train", "stuck"):
        await fork.emit(book(name))
    report = await fork.discard()
    assert "office is closed" in report.failed[0].problem
    assert world[-1] == "cancel train TRAIN"


async def test_one_line_holds_every_irreversible_tool(root):
    with root.intercept(sp.approval(lambda intent: intent.args["text"] == "fine")):
        await root.emit(send("fine"))
        await root.emit(book("train"))
        with pytest.raises(sp.Denied):
            await root.emit(send("rude"))
    assert world == ["send fine", "book train"]


async def test_replay_repeats_no_irreversible_tool_without_approval(root):
    @sp.task
    async def edited() -> None:
        await book("bus")
        await send("hello")

    await root.run(trip)
    with pytest.raises(sp.Denied, match="irreversible"):
        await root.replay(edited)
    assert world.count("send hello") == 1
    await root.replay(edited, approve=lambda intent: True)
    assert world.count("send hello") == 2


async def test_a_task_cannot_revert_its_own_scope(root):
    @sp.task
    async def paradox() -> None:
        await sp.current().revert(sp.current().head)

    with pytest.raises(sp.ShepherdError, match="its own scope"):
        await root.run(paradox)
    assert len(commits(root, "task.end")) == 1


FLOW = """
    import os, pathlib, shepherd as sp
    HERE = pathlib.Path(__file__).parent

    def did(what):
        with open(HERE / "world", "a") as file:
            print(what, file=file)
        if os.environ.get("DIE_AT") == what:
            os.kill(os.getpid(), 9)

    @sp.tool(compensate=lambda n: did(f"undo{n}"))
    async def book(n: int) -> None:
        did(f"book{n}")

    @sp.tool
    async def send() -> None:
        did("send")

    @sp.task
    async def flow() -> str:
        for n in range(3):
            await book(n)
        await send()
        return "finished"
"""


def test_a_crash_among_compensations_repeats_none(project, tmp_path):
    flow = write(tmp_path / "flow.py", FLOW)
    cli(project, "run", f"{flow}:flow", "--name", "b")
    cli(project, "discard", "b", env={"DIE_AT": "undo1"}, status=-9)
    report = cli(project, "discard", "b", status=1).stdout
    assert (tmp_path / "world").read_text().split()[4:] == ["undo2", "undo1", "undo0"]
    assert "Could not be compensated: book(n=1)" in report and "Cannot be undone: send()" in report


def test_a_lost_outcome_is_asked_about(project, tmp_path):
    flow = write(tmp_path / "flow.py", FLOW)
    cli(project, "run", f"{flow}:flow", "--name", "b", env={"DIE_AT": "send"}, status=-9)
    assert "outcome of send() is unknown" in cli(project, "resume", "b", status=1).stderr
    assert cli(project, "resume", "b", "--unknown", "retry", "-q").stdout == "finished\n"
    assert (tmp_path / "world").read_text().split() == ["book0", "book1", "book2", "send", "send"]
