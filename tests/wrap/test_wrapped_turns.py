"""The turns of a wrapped agent."""

import pytest
from wrapping import HI, plain, post, send

SCRIPT = [("bash", {"command": "echo one | tee one"}), ("bash", {"command": "touch two"}), "Done."]
EXPECTED = [(1, ["one"], False), (2, ["two"], False), (3, [], True)]


def outline(turns):
    return [(turn.number, turn.diff.paths, turn.done) for turn in turns]


async def test_a_fork_before_a_turn_has_the_files_of_the_turns_before(root, server):
    server.script = SCRIPT
    await root.run(plain("openai"))
    assert outline(root.turns()) == EXPECTED
    assert "one" in root.turns()[0].results[0].result
    fork = await root.fork("main@t2")
    assert (await fork.diff(root)).paths == ["two"]
    assert await fork.resume() == "Done.\n" and server.requests[3:] == server.requests[1:3]


async def test_it_takes_one_turn_at_a_time(root, server):
    server.script = SCRIPT
    turns = [await root.step(plain("openai"))]
    for count in (1, 2):
        assert len(server.requests) == count
        turns.append(await root.step())
    assert outline(turns) == outline(root.turns()) == EXPECTED and len(server.requests) == 3


@pytest.mark.parametrize(("tools", "count"), [(True, 1), (False, 2)])
async def test_a_call_on_the_side_is_no_turn(root, server, tools, count):
    server.script = lambda body: "Hello."
    offered = {"tools": [{"type": "function", "function": {"name": "t", "parameters": {}}}]} if tools else {}
    title = {"model": "m", "messages": [{"role": "user", "content": "A title."}]}
    await send(
        root,
        *(post("/v1/chat/completions", body) for body in (title, {"model": "m", "messages": HI, **offered})),
    )
    assert len(root.turns()) == count


async def test_a_known_call_on_the_side_is_no_turn_though_it_offers_tools(root, server):
    server.script = lambda body: "Hello."
    offered = {"model": "m", "tools": [{"type": "function", "function": {"name": "t", "parameters": {}}}]}
    title = [
        {"role": "user", "content": "Generate a concise, single-line task title of at most 36 characters."}
    ]
    guess = [
        *HI,
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "[SUGGESTION MODE: Guess."},
    ]
    await send(
        root, *(post("/v1/chat/completions", {**offered, "messages": each}) for each in (title, HI, guess))
    )
    assert len(root.turns()) == 1
