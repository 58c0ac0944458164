"""Whatever happens to a run, the prompt so far goes out byte for byte as before."""

import json
import signal

import pytest
from model_server import Answer, turn
from models.support import bash, commits, prompt_bytes, resume_elsewhere, tool_results, turns, work

import shepherd as sp

ODD = {"z": [1.0, 10**20, None], "a": "\u00e9\u2028"}
SIGNED = {
    "openai": [
        {"reasoning_details": [{"index": 0, "type": "reasoning.text", "text": "Hm.", "signature": "c2ln"}]},
        {"novelty": ODD},
    ],
    "openai-responses": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
        {"type": "novelty", **ODD},
    ],
    "anthropic": [
        {"type": "thinking", "thinking": "", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "b3BhcXVl"},
        {"type": "novelty", **ODD},
    ],
}


def script(provider):
    return [
        [*SIGNED[provider], "First a look \u2028 around.", ("bash", '{ "timeout":5,  "command":"ls" }')],
        [bash("echo caf\u00e9 > menu"), ("read_file", {"path": "missing"})],
        bash("cat menu"),
        "Done.",
    ]


@pytest.mark.parametrize(
    "model",
    [
        "openai:test",
        "openai:anthropic/claude-sonnet-5.6",
        "openai:gpt-5.6",
        "openai-responses:test",
        "openai-responses:gpt-5.6",
        "anthropic:test",
    ],
)
async def test_prefix_survives_fork_revert_note_and_new_process(project, server, model):
    server.script = script("openai-responses" if "gpt-5.6" in model else model.partition(":")[0])

    async def first_request(action):
        count = len(server.sent)
        await action
        return prompt_bytes(server.sent[count])

    async with sp.open(project, model=model) as root:
        await root.run(work)
        original = [prompt_bytes(sent) for sent in server.sent]
        assert all(map(bytes.startswith, original[1:], original))
        assert b"edit_file" in original[0]
        assert b"software engineer" in original[0]
        point = commits(root, "model.intent")[2]
        before = root.log()[point.index - 1]

        for at in (point, before, commits(root, "model.outcome")[1]):
            assert await first_request((await root.fork(at)).resume()) == original[2]

        noted = await root.fork(before)
        await noted.inject("Mind the accents.")
        sent = await first_request(noted.resume())
        assert sent.startswith(original[2])
        assert b"Mind the accents." in sent[len(original[2]) :]
        assert prompt_bytes(server.sent[-1]).startswith(sent)

        await root.fork(before, name="later")
        await root.revert(before)
        assert await first_request(root.resume()) == original[2]

    count = len(server.sent)
    assert await resume_elsewhere(project, "later") == 0
    assert [prompt_bytes(sent) for sent in server.sent[count:]] == original[2:]
    assert len({body.get("prompt_cache_key") for body in server.requests}) == 1


async def test_signed_and_unknown_blocks_go_back_unchanged_after_reopening(project, server, provider):
    server.script = script(provider)
    async with sp.open(project, branch="b", model=f"{provider}:test") as root:
        with pytest.raises(sp.LimitExceeded):
            await root.run(work.options(max_turns=1))
    async with sp.open(project, branch="b") as root:
        await root.resume(work.options(max_turns=9))
    sent, blocks = turns(server.requests[1]), SIGNED[provider]
    if provider == "openai":
        returned = [{key: sent[2][key]} for key in ("reasoning_details", "novelty")]
    else:
        returned = sent[1]["content"][:3] if provider == "anthropic" else sent[2:4]
    assert json.dumps(returned) == json.dumps(blocks)


async def test_a_fork_can_change_provider(scope, server, provider):
    server.script = script(provider)
    await scope.run(work)
    expected = tool_results(server.requests[2])
    for other in SIGNED.keys() - {provider}:
        count = len(server.sent)
        fork = await scope.fork(commits(scope, "model.intent")[2], model=f"{other}:test")
        assert await fork.resume() == "Done."
        assert tool_results(server.requests[count]) == expected
        assert b"c2ln" not in server.sent[count]


async def test_every_call_has_one_result_after_a_kill(project, server, provider):
    server.script = [[bash("echo first"), bash("echo second"), bash("echo third")], "Done."]
    async with sp.open(project, branch="b", model=f"{provider}:test") as root:
        with root.budget(calls=0), pytest.raises(sp.LimitExceeded):
            await root.run(work)
    assert await resume_elsewhere(project, "b", fatal="echo second") == -signal.SIGKILL
    async with sp.open(project, branch="b") as root:
        assert root.head.event.command == "echo second"
        assert await root.resume() == "Done."
        calls = [call.id for message in root.messages() for call in message.tool_calls]
    assert [turn(body) for body in server.requests] == [0, 1]
    assert tool_results(server.requests[1]) == list(zip(calls, ["first", "second", "third"], strict=True))


async def test_a_plain_reply_is_stored_once(project, server):
    server.script = [Answer(["Looking.", bash("ls")]), "Done."]
    for provider in ("openai", "anthropic"):
        async with sp.open(project, model=f"{provider}:test") as root:
            await root.run(work)
            assert [message.raw for message in root.messages()] == [{}] * 5
