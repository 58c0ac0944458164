"""What each provider sends, and how it reads what comes back."""

import subprocess
import sys

import pytest
from model_server import Answer, Raw
from models.support import bash, complete, question, stream, tool_results, turns, work

import shepherd as sp


async def test_text_is_streamed_in_pieces(server, provider):
    server.script, pieces = ["One \u2028 two."], []
    reply = await complete(f"{provider}:test", on_text=pieces.append)
    assert pieces == ["One \u2028", " two."]
    assert reply.message.content == "One \u2028 two."
    assert reply.info["response_id"]


async def test_usage_counts_cached_tokens_as_input(scope, server):
    server.script = [Answer("Because.", input=1000, output=7, cached=800, written=150)]
    await scope.run(question)
    assert scope.usage == sp.Usage(1000, 7, cached_tokens=800, cache_write_tokens=150, calls=1, cost=None)


@pytest.mark.parametrize(
    ("model", "written", "dollars_a_million"),
    [
        ("anthropic:claude-haiku-4-5", 1000, 1000 * 1 + 1000 * 1.25 + 8000 * 0.1 + 100 * 5),
        ("openai:gpt-4o", 0, 2000 * 2.5 + 8000 * 1.25 + 100 * 10),
        ("openai-responses:gpt-4o", 0, 2000 * 2.5 + 8000 * 1.25 + 100 * 10),
    ],
)
async def test_cost_is_at_list_price(project, server, model, written, dollars_a_million):
    server.script = [Answer("Because.", input=10_000, output=100, cached=8000, written=written)]
    async with sp.open(project, model=model) as root:
        await root.run(question)
        assert root.usage.cost == pytest.approx(dollars_a_million / 1e6)


async def test_settings_reach_the_provider(scope, server, provider):
    server.script = ["Done."]
    await scope.run(work.options(temperature=0, seed=7, max_output_tokens=50))
    limit = {"openai": "max_completion_tokens", "openai-responses": "max_output_tokens"}.get(
        provider, "max_tokens"
    )
    body = server.requests[0]
    assert (body["model"], body[limit], body["stream"]) == ("test", 50, True)
    assert body.get("temperature") == (None if provider == "anthropic" else 0)
    assert body.get("seed") == (7 if provider == "openai" else None)


async def test_a_server_that_does_not_stream(server, provider):
    whole = {
        "openai": {
            "choices": [{"message": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}]
        },
        "openai-responses": {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": "Hello."}]}]
        },
        "anthropic": {"content": [{"type": "text", "text": "Hello."}], "stop_reason": "end_turn"},
    }
    server.script, pieces = [Raw(200, whole[provider])], []
    reply = await complete(f"{provider}:test", on_text=pieces.append)
    assert (reply.message.content, reply.stop, pieces) == ("Hello.", "", ["Hello."])


async def test_chat_calls_with_one_index_or_no_id_stay_apart(server):
    def call(**fields):
        piece = {"function": {"name": "bash", "arguments": {"command": "ls"}}, **fields}
        return {"choices": [{"delta": {"tool_calls": [piece]}}]}

    end = {"choices": [{"finish_reason": "tool_calls"}]}
    server.script = [stream(call(index=0, id="a"), call(index=0, id="b"), call(), end)]
    calls = (await complete("openai:test")).message.tool_calls
    assert calls == tuple(sp.ToolCall("bash", '{"command":"ls"}', id) for id in ("a", "b", "call_0_2"))


@pytest.mark.parametrize("repeated", [{}, {"name": "bash"}, {"name": ""}])
async def test_a_chat_call_with_a_new_id_on_each_fragment_is_one_call(server, repeated):
    functions = [
        {"name": "bash"},
        {**repeated, "arguments": '{"command"'},
        {**repeated, "arguments": ': "ls"}'},
    ]
    pieces = [{"index": 0, "id": f"id{n}", "function": each} for n, each in enumerate(functions * 2)]
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    server.script = [stream(*events, {"choices": [{"finish_reason": "tool_calls"}]})]
    calls = (await complete("openai:test")).message.tool_calls
    assert calls == tuple(sp.ToolCall("bash", '{"command": "ls"}', id) for id in ("id0", "id3"))


async def test_broken_arguments_are_reported_and_not_sent_back(scope, server):
    server.script = [("bash", '{"command": "unfinis'), "Done."]
    await scope.run(work)
    assert "not a valid JSON object" in tool_results(server.requests[1])[0][1]
    assert b"unfinis" not in server.sent[1]
    assert scope.messages()[2].tool_calls[0].arguments == '{"command": "unfinis'


async def test_bytes_that_are_not_utf8_can_be_sent(scope, server):
    server.script = [bash(r"printf 'caf\xe9'"), "Done."]
    assert await scope.run(work, "Read caf\udce9.") == "Done."
    assert b"Read caf?." in server.sent[0]
    assert tool_results(server.requests[1])[0][1].startswith("caf")


@pytest.mark.parametrize("provider", ["anthropic"])
async def test_messages_never_holds_blank_text_and_groups_results(scope, server):
    @sp.task
    async def count() -> int:
        """Count."""

    server.script = [[], ["\n", bash("true"), ("nothing", {})], ("finish", {"result": 1})]
    await scope.run(count)
    sent = turns(server.requests[-1])
    assert [[block["type"] for block in turn["content"]] for turn in sent[1:]] == [
        ["text"],
        ["text"],
        ["tool_use", "tool_use"],
        ["tool_result", "tool_result"],
    ]
    assert sent[1]["content"][0]["text"].strip()
    assert [block.get("is_error") for block in sent[-1]["content"]] == [None, True]


@pytest.mark.parametrize(
    ("provider", "block"),
    [
        ("anthropic", {"type": "thinking", "thinking": "Half a thought", "signature": ""}),
        ("openai-responses", {"type": "reasoning", "id": "rs_1", "summary": ["Half a thought"]}),
    ],
)
async def test_reasoning_that_was_cut_off_is_not_sent_back(scope, server, block):
    server.script = [Answer([block], stop="length"), "Done."]
    assert await scope.run(work) == "Done."
    assert b"Half a thought" not in server.sent[1]


def test_no_sdk_is_imported_until_a_model_is_called(project):
    code = """if True:
        import asyncio, sys
        import shepherd as sp, shepherd.cli.main
        async def main():
            async with sp.open(sys.argv[1], model="anthropic:test") as root:
                await root.fork(model="hf:test")
        asyncio.run(main())
        print(sorted({"anthropic", "openai", "genai_prices", "torch", "transformers"} & sys.modules.keys()))
    """
    done = subprocess.run([sys.executable, "-c", code, project], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
