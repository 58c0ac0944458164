"""Replies that the gateway holds: the agent is kept waiting, and gets only what was reviewed."""

import asyncio
import json

import anthropic
import openai
import pytest
from helpers import commits
from model_server import Raw, fault
from wrapping import HI, plain, post, send

import shepherd as sp
from shepherd.runtime.wrapped import gateway

STREAMS = {
    "openai": post("/v1/chat/completions", {"messages": HI, "stream": True}),
    "openai-responses": post("/v1/responses", {"input": HI, "stream": True}),
    "anthropic": post("/v1/messages", {"messages": HI, "stream": True}),
    "gemini": post(
        "/v1beta/models/m:streamGenerateContent?alt=sse", {"contents": [{"parts": [{"text": "Hi."}]}]}
    ),
}
END = {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
REMOVAL = {"name": "bash", "arguments": '{"command": "rm README"}'}


def stream(*events):
    data = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events)
    return Raw(200, data, {"content-type": "text/event-stream"})


def fragment(function, choice=0, **fields):
    piece = {"index": 0, "id": "a", "function": function, **fields}
    return {"choices": [{"index": choice, "delta": {"tool_calls": [piece]}}]}


def deny_removal(intent):
    return sp.Deny("No.") if intent.kind == "tool.intent" and "rm " in str(intent.args) else None


@pytest.fixture
def slow(monkeypatch):
    """An interceptor that holds each model call for several pings."""

    async def hold(intent):
        await asyncio.sleep(0.1 if intent.kind == "model.intent" else 0)
        return deny_removal(intent)

    monkeypatch.setattr(gateway, "PING_SECONDS", 0.02)
    return hold


async def as_the_sdk_reads(server, api, text):
    server.script = [Raw(200, text, {"content-type": "text/event-stream"})]
    if api == "anthropic":
        async with (
            anthropic.AsyncAnthropic() as client,
            client.messages.stream(model="m", messages=HI, max_tokens=9) as events,
        ):
            return await events.get_final_text()
    async with openai.AsyncOpenAI() as client:
        if api == "openai":
            async with client.chat.completions.stream(model="m", messages=HI) as events:
                return (await events.get_final_completion()).choices[0].message.content
        async with client.responses.stream(model="m", input=HI) as events:
            return (await events.get_final_response()).output_text


async def test_a_held_stream_is_pinged_and_still_reviewed(root, server, slow):
    server.script = [("bash", {"command": "rm README"}), "Hello."]
    with root.intercept(slow):
        answers = dict(zip(STREAMS, await send(root, *STREAMS.values()), strict=True))
    pings = [": ping\n\n: ping", ": ping", "event: ping", "\n\ndata:"]
    for ping, (api, (status, text)) in zip(pings, answers.items(), strict=True):
        assert status == 200 and 0 <= text.find(ping) < text.find("Hel") and "README" not in text
        if api != "gemini":
            assert await as_the_sdk_reads(server, api, text) == "Hello."


@pytest.mark.parametrize(("reply", "says"), [(fault(429, "Slow down."), "Slow down"), (stream(), "cut")])
async def test_a_failure_after_a_ping_is_the_formats_stream_error(root, server, slow, reply, says):
    server.script = [reply]
    with root.intercept(slow):
        *texts, of_gemini = (text for _, text in await send(root, *STREAMS.values()))
    for api, text in zip(STREAMS, texts, strict=False):
        with pytest.raises((openai.APIError, anthropic.APIError), match=says):
            await as_the_sdk_reads(server, api, text)
    error = json.loads(of_gemini)["error"]
    assert says in error["message"] and error["code"] in (429, 502)


async def test_a_prompt_failure_keeps_its_status(root, server):
    server.script = [fault(429)]
    with root.intercept(deny_removal):
        assert [status for status, _ in await send(root, *STREAMS.values())] == [429] * 4


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_call_with_a_new_id_on_each_fragment_is_one_call(root, server, guarded):
    pieces = [{"name": "bash", "arguments": ""}, {"arguments": '{"command": '}, {"arguments": '"rm README"}'}]
    server.script = [stream(*(fragment(each, id=f"id{n}") for n, each in enumerate(pieces)), END), "Done."]
    if guarded:
        with root.intercept(deny_removal):
            await root.run(plain("openai", "stream"))
    else:
        await root.run(plain("openai", "stream"))
    (asked,), (outcome,) = commits(root, "tool.intent"), commits(root, "tool.outcome")
    assert asked.event.args == {"command": "rm README"} and bool(outcome.event.error) == guarded
    assert (await root.diff()).paths == ([] if guarded else ["README"])


async def test_a_reply_that_cannot_be_read_never_passes_an_interceptor(root, server):
    whole = {
        "choices": [{"message": {"role": "assistant", "tool_calls": [{"id": "a", "function": REMOVAL}]}}]
    }
    replies = [
        stream(fragment({"arguments": REMOVAL["arguments"]}), END),
        stream(json.dumps(fragment(REMOVAL)) + ",", END),
        stream(END, fragment(REMOVAL, choice=1), {"choices": [{"index": 1, "finish_reason": "stop"}]}),
        stream({"choices": [{"delta": {"function_call": REMOVAL}}]}, END),
        stream({**fragment(REMOVAL), "error": {"message": "Oops."}}),
        Raw(200, json.dumps(whole) + ","),
        Raw(201, whole),
        stream(fragment({**REMOVAL, "arguments": REMOVAL["arguments"][:-1]}), END),
    ]
    server.script = lambda body: replies[len(server.requests) - 1]
    with root.intercept(deny_removal):
        answers = await send(root, *[STREAMS["openai"]] * len(replies))
    assert [status for status, _ in answers] == [502, 502, 502, 502, 200, 502, 502, 200]
    assert not any("README" in text for status, text in answers if status == 200)
    assert "cannot be reviewed" in answers[0][1] and "Oops." in answers[4][1]


async def test_a_call_after_one_that_the_provider_ran_is_reviewed(root, server):
    search = {"execution": "server", "call_id": None}
    own = [{"type": "tool_search_call", **search}, {"type": "tool_search_output", **search, "tools": []}]
    server.script = lambda body: (
        [*own, ("bash", REMOVAL["arguments"])] if len(server.requests) == 1 else "Hello."
    )
    with root.intercept(deny_removal):
        ((_, text),) = await send(root, STREAMS["openai-responses"])
    assert "README" not in text and [each.event.name for each in commits(root, "tool.intent")] == ["bash"]
