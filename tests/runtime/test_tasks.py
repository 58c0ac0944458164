"""Tasks with bodies: values, subtasks, concurrency, and resuming from any commit."""

import asyncio
import dataclasses
import threading

import pytest
from helpers import commits, kinds, out

import shepherd as sp

performed = []


@pytest.fixture(autouse=True)
def forget():
    performed.clear()


@dataclasses.dataclass
class Point:
    x: int
    tags: set[str]
    raw: bytes = b"\xff"


@sp.tool(tier="reversible")
async def note(label: str, delay: float = 0) -> str:
    await asyncio.sleep(delay)
    performed.append(label)
    return label.upper()


@sp.tool(tier="reversible")
async def broken() -> None:
    performed.append("broken")
    raise KeyError("gone")


@sp.task
async def child(label: str) -> Point:
    return Point(len(await note(label)), {label, "b"})


@sp.task
async def everything(word: str) -> list[str]:
    seen = [(await sp.sh(f"echo {word} >> log; cat log")).stdout]
    points = await asyncio.gather(child("one"), child("three"))
    seen += [str(point.x) for point in points]
    try:
        await broken()
    except KeyError as error:
        seen.append(repr(error))
    async with asyncio.TaskGroup() as group:
        slow, fast = group.create_task(note("slow", 0.02)), group.create_task(note("fast"))
    seen += [slow.result(), fast.result(), await sp.ask("Say something.")]
    return [*seen, (await sp.current().read("log")).decode()]


async def test_resuming_from_every_commit_repeats_no_recorded_effect(project):
    def script(request):
        performed.append("model")
        return "something"

    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        result = await root.run(everything, "hi")
        assert result == ["hi\n", "3", "5", "KeyError('gone')", "SLOW", "FAST", "something", "hi\n"]
        log, total = root.log(), len(performed)
        for commit in log[1:]:
            performed.clear()
            fork = await root.fork(commit)
            assert await fork.resume() == result
            recorded = sum(c.event.kind in ("tool.outcome", "model.outcome") for c in log[: commit.index + 1])
            assert len(performed) == total - recorded
            assert fork.log()[: commit.index + 1] == log[: commit.index + 1]


async def test_the_winner_of_a_race_wins_again(root):
    delays = {"a": 0.2, "b": 0}

    @sp.tool(tier="pure")
    async def runner(name: str) -> str:
        await asyncio.sleep(delays[name])
        return name

    @sp.task
    async def race() -> str:
        done, pending = await asyncio.wait(
            [asyncio.create_task(runner(name)) for name in "ab"], return_when=asyncio.FIRST_COMPLETED
        )
        for task in pending:
            task.cancel()
        await asyncio.wait(pending)
        return (await sp.sh(f"echo {done.pop().result()}")).stdout

    assert await root.run(race) == "b\n"
    delays.update(a=0, b=0.2)
    assert await (await root.fork(commits(root, "shell.intent")[0])).resume(race) == "b\n"


async def test_time_and_randomness_are_recorded(root):
    @sp.task
    async def draw() -> str:
        value = f"{sp.now()} {sp.random().random()}"
        await sp.sh("true")
        return value

    first = await root.run(draw)
    assert await (await root.fork(commits(root, "shell.intent")[0])).resume(draw) == first
    assert await root.run(draw) != first


async def test_results_are_typed(root):
    assert await root.run(child, "four") == Point(4, {"four", "b"})
    assert await root.run(child.bind(label="x")) == Point(1, {"x", "b"})

    @sp.task
    async def liar() -> int:
        return "many"

    with pytest.raises(sp.InvalidValue, match="result of liar"):
        await root.run(liar)


async def test_bad_arguments_are_refused_before_anything_is_recorded(root):
    @sp.task
    async def anything(value) -> None: ...

    for attempt, message in (
        (lambda: root.run(child), "label is missing"),
        (lambda: root.run(child, 1), "not a valid str"),
        (lambda: root.run(child, "a", "b"), "too many"),
        (lambda: root.run(anything, threading.Lock()), "cannot be recorded"),
        (lambda: root.run(child("a")), "a call, not a task"),
        (lambda: root.run(print), "@sp.task"),
    ):
        with pytest.raises(sp.InvalidValue, match=message):
            await attempt()
    assert kinds(root) == ["import"]
    with pytest.raises(sp.ShepherdError, match="only inside a task"):
        await sp.sh("true")


async def test_a_changed_body_diverges_and_shows_both_intents(root):
    def body(command):
        @sp.task
        async def work() -> None:
            await sp.sh(command)
            await sp.sh("touch second")

        return work

    await root.run(body("echo old"))
    fork = await root.fork(commits(root, "shell.outcome")[0])
    head = fork.head
    with pytest.raises(sp.Diverged, match=r"(?s)echo old.*echo new"):
        await fork.resume(body("echo new"))
    assert fork.head == head
    await fork.resume(body("echo old"))
    assert fork.head == root.head


async def test_a_failure_is_recorded_and_a_mended_body_carries_on(root):
    divisor = [0]

    @sp.task
    async def fragile() -> float:
        await note("once")
        return 1 / divisor[0]

    with pytest.raises(ZeroDivisionError):
        await root.run(fragile)
    assert "ZeroDivisionError" in str(root.head.event.error)
    divisor[0] = 2
    assert await root.resume() == 0.5
    assert performed == ["once"]


async def test_revert_moves_files_shell_and_agent_and_can_be_undone(project):
    @sp.task
    async def edit() -> str:
        """Edit."""

    script = [sp.ScriptedModel.call("bash", command="echo changed > README; cd src"), "Done."]
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        await root.run(edit)
        end, talk = root.head, root.messages()
        report = await root.revert(commits(root, "model.outcome")[0])
        assert await root.read("README") == b"hello\n"
        assert root.messages() == talk[:3]
        await root.revert(report.previous)
        assert (root.head, root.messages()) == (end, talk)
        assert await out(root, "cat ../README") == "changed\n"


async def test_a_discarded_branch_stays_readable_and_its_task_stops(project, root):
    @sp.task
    async def forever() -> None:
        await sp.sh("echo work > f")
        await sp.sh("sleep 300")

    fork = await root.fork(name="doomed")
    running = asyncio.create_task(fork.run(forever))
    async for commit in fork.watch():
        if getattr(commit.event, "command", "") == "sleep 300":
            break
    report = await fork.discard()
    with pytest.raises(sp.ShepherdError, match="discarded"):
        await running
    with sp.Store(project) as store:
        assert list(store.branches()) == ["main"]
        assert store.commit(report.previous).read("f") == b"work\n"
    assert kinds(root) == ["import"]


@sp.tool(tier="reversible")
async def instant() -> None:
    pass


@sp.task
async def wrapped() -> None:
    await instant()


@sp.task
async def contest(runners: str, waited_for: int) -> list[int]:
    """The order in which subtasks (s) and tools (t) finish. The last ones are cancelled."""
    order, enough = [], asyncio.Event()

    async def run(number, kind):
        await (wrapped if kind == "s" else instant)()
        order.append(number)
        if len(order) == waited_for:
            enough.set()

    running = [asyncio.create_task(run(*each)) for each in enumerate(runners)]
    await enough.wait()
    for _ in range(3):
        await asyncio.sleep(0)
    for task in running:
        task.cancel()
    await asyncio.wait(running)
    await instant()
    return order


@pytest.mark.parametrize("waited_for", [1, 2, 3])
async def test_a_race_between_subtasks_and_effects_replays_as_it_ran(root, waited_for):
    for runners in ("tst", "sts", "tss", "sst", "stt", "tts", "ttss"):
        order = await root.run(contest, runners, waited_for)
        again = await root.replay()
        assert (again.result, again.diverged_at) == (order, None), runners
