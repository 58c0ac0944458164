"""The turns of a wrapped agent."""

import json

import pytest
from wrapping import HI, plain, post, send

import shepherd as sp
from shepherd.presentation.rows import rows_of, typed_text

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


def claude_call(prompt, *, subagent):
    system = f"x-anthropic-billing-header: cc_entrypoint=cli;{' cc_is_subagent=true;' * subagent}"
    tools = [{"name": "t", "input_schema": {"type": "object"}}]
    body = {"model": "m", "max_tokens": 9, "system": [{"type": "text", "text": system}], "tools": tools}
    return post("/v1/messages", {**body, "messages": [{"role": "user", "content": prompt}]})


def codex_call(prompt, *, subagent):
    turn = json.dumps({"thread_source": "subagent" if subagent else "user"})
    body = {"model": "m", "tools": [{"type": "function", "name": "t", "parameters": {}}]}
    body["client_metadata"] = {"x-codex-turn-metadata": turn}
    return post("/v1/responses", {**body, "input": [{"role": "user", "content": prompt}]})


@pytest.mark.parametrize("call", [claude_call, codex_call])
async def test_a_marked_call_is_a_subagents_though_no_tool_is_running(root, server, call):
    server.script = ["Main.", "Looked."]
    await send(root, call("Do it.", subagent=False), call("Look around.", subagent=True))
    assert [turn.message.content for turn in root.turns()] == ["Main."]
    assert [row.depth for row in rows_of(root.log()) if row.kind == "turn"] == [0, 1]


@pytest.mark.parametrize("call", [claude_call, codex_call])
async def test_a_subagent_that_does_all_the_work_has_the_turns(root, server, call):
    server.script = ["Reviewed."]
    await send(root, call("Review it.", subagent=True))
    assert [turn.message.content for turn in root.turns()] == ["Reviewed."]


def test_the_report_of_codexs_subagent_is_no_prompt_of_the_users():
    report = "Message Type: FINAL_ANSWER\nTask name: /root\nSender: /root/look\nPayload:\nLooked."
    assert typed_text(sp.events.ModelIntent(messages=(sp.Message("user", report),))) == ""
