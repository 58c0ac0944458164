"""A run as turns, and running it one turn at a time."""

import pytest
from helpers import call, cli, commits, out

import shepherd as sp


@sp.task
async def helper() -> str:
    """Help."""


@sp.task(tools=[helper])
async def work(goal: str) -> str:
    """Do the work."""


@pytest.fixture
def asked():
    return []


@pytest.fixture
async def scope(project, asked):
    def script(request):
        asked.append(request.messages[-1].content)
        if not any(tool.name == "helper" for tool in request.tools):
            return "Helped." if request.turn else call("bash", command="echo inner")
        replies = [
            call("bash", command="echo one | tee one"),
            call("helper"),
            call("bash", command="touch two"),
        ]
        return replies[request.turn] if request.turn < 3 else "Done."

    async with sp.open(project, branch="b", model=sp.ScriptedModel(script)) as scope:
        yield scope


async def test_a_turn_is_a_reply_and_its_effects(scope):
    await scope.run(work, "a goal")
    await out(scope, "touch later")
    turns = scope.turns()
    assert [(turn.number, turn.diff.paths, turn.done) for turn in turns] == [
        (1, ["one"], False),
        (2, [], False),
        (3, ["two"], False),
        (4, [], True),
    ]
    assert [result.stdout for result in turns[0].results] == ["one\n"]
    assert [result.result for result in turns[1].results] == ["Helped."]
    assert (turns[3].message.content, turns[3].results, turns[3].after.event.kind) == (
        "Done.",
        [],
        "task.end",
    )
    assert [turn.after for turn in turns[:-1]] == [turn.before for turn in turns[1:]]


async def test_a_ref_names_the_state_before_a_turn(scope, project, asked):
    await scope.run(work, "a goal")
    fork = await scope.fork("b@t3")
    assert fork.head == scope.turns()[2].before and len(fork.turns()) == 2
    assert (await scope.fork("b@t-1")).head == scope.turns()[3].before
    asked.clear()
    assert await fork.resume() == "Done." and len(asked) == 2
    assert "run from 1 to 4" in cli(project, "fork", "b@t5", "late", status=1).stderr
    with pytest.raises(sp.UnknownRef, match="run from 1 to 4"):
        await scope.fork("b@t0")


async def test_stepping_gives_the_same_turns_as_running(scope, asked):
    whole = await scope.fork()
    await whole.run(work, "a goal")
    calls, stepped = len(asked), [await scope.step(work, "a goal")]
    assert len(asked) == calls + 1 and stepped[0].after == scope.head
    while not stepped[-1].done:
        stepped.append(await scope.step())
    assert len(asked) == 2 * calls and stepped == scope.turns()
    assert [(each.message, each.results) for each in stepped] == [
        (each.message, each.results) for each in whole.turns()
    ]
    assert await scope.step() == stepped[-1] and await scope.resume() == "Done."


async def test_a_note_between_steps_is_in_the_next_call(scope, asked):
    await scope.step(work, "a goal")
    await scope.inject("Hurry.")
    assert (await scope.step(work, "a goal")).number == 2
    assert asked[1] == "Hurry." and len(commits(scope, "task.start")) == 2


async def test_a_task_without_a_model_call_has_no_turn(scope):
    @sp.task
    async def plain() -> None:
        await sp.sh("true")

    with pytest.raises(sp.ShepherdError, match="ended without a model call"):
        await scope.step(plain)
    with pytest.raises(sp.InvalidValue, match="only with a task"):
        await scope.step(None, "a goal")


STEPPER = """
import shepherd as sp

@sp.task
async def stepper(agent: sp.Task) -> list[str]:
    await sp.ask("Mine.")
    fork = await sp.current().fork()
    turns = [await fork.step(agent, "a goal"), await fork.step()]
    return [f"{turn.number} {turn.diff.paths}" for turn in (*turns, fork.turns()[0])]
"""


async def test_a_loaded_meta_agent_steps_and_replays(scope, asked):
    expected = ["1 ['one']", "2 []", "1 ['one']"]
    assert await scope.run(sp.load_task(STEPPER, "stepper"), work) == expected
    asked.clear()
    replayed = await scope.replay()
    assert (replayed.result, replayed.diverged_at, asked) == (expected, None, [])


async def test_a_rewrite_can_tell_the_agent(scope, asked):
    def guard(intent):
        if getattr(intent, "command", "").startswith("echo one"):
            return sp.Rewrite(intent.replace(command="echo safe"), note="A safer command ran.")
        return None

    with scope.intercept(guard):
        await scope.run(work, "a goal")
    assert asked[1] == "A safer command ran." and asked.count(asked[1]) == 1
    assert (await scope.replay()).diverged_at is None
