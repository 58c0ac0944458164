"""Waiting out a busy server, and telling a whole reply from one that the server gave up on."""

import json
import time
from email.utils import formatdate

import pytest
from helpers import cli
from model_server import Answer, Raw, fault
from models.support import bash, commits, complete, in_turn, stream, work

import shepherd as sp
from shepherd.errors import ContextFull

OVERLOADED = stream({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
LIMITED = Raw(429, {"error": {"message": "Slow down."}})
TEXT = {"choices": [{"delta": {"content": "Whole."}}]}
END = {"choices": [{"finish_reason": "eos"}]}


@pytest.mark.parametrize("busy", [LIMITED, Raw(529), OVERLOADED, fault(429, retry_after=2)])
async def test_a_busy_server_is_waited_for_for_ten_minutes_and_each_wait_is_shown(server, waits, busy):
    server.script, notices = [busy], []
    with pytest.raises(sp.ModelError, match="Wait a while, then resume"):
        await complete("anthropic:test", on_notice=notices.append)
    assert 595 < sum(waits) <= 600.001 and max(waits) < 75
    assert len(notices) == len(waits) and f"Trying again in {waits[1]:.1f} s" in notices[1]


async def test_the_user_sets_how_long(server, waits, models_file):
    models_file("[openai]\nwait = 20")
    in_turn(server, LIMITED)
    with pytest.raises(sp.ModelError):
        await complete("openai:test")
    assert sum(waits) == pytest.approx(20)


async def test_a_date_in_retry_after_is_honoured(server, waits):
    in_turn(server, fault(429, retry_after=formatdate(time.time() + 300, usegmt=True)), "Done.")
    await complete("openai:test")
    assert 200 < waits[0] < 400


@pytest.mark.parametrize(
    ("refusal", "says"),
    [
        (Raw(429, {"error": {"code": "insufficient_quota", "message": "No credit."}}), "Add credit"),
        (fault(429, retry_after=86400), "Wait a while"),
    ],
)
async def test_what_no_short_wait_mends_is_not_waited_for(server, waits, refusal, says):
    server.script = [refusal]
    with pytest.raises(sp.ModelError, match=says):
        await complete("openai:test")
    assert waits == []


def test_the_command_line_shows_the_wait_and_takes_options_off(project, server):
    in_turn(server, fault(429, "Slow down."), bash("true"), fault(400, "bad tier"), "Done.")
    options = ("--effort", "high", "--extra", '{"service_tier": "flex"}', "--temperature", "0")
    done = cli(project, "run", "Go.", "--name", "b", "--model", "openai:test", *options, status=1)
    assert "answered 429 (Slow down.). Trying again in" in done.stderr and "--unset NAME" in done.stderr
    cli(project, "resume", "b", "--unset", "extra", "--unset", "temperature")
    sent = [
        [body.get(name) for name in ("reasoning_effort", "service_tier", "temperature")]
        for body in server.requests
    ]
    assert sent[-2:] == [["high", "flex", 0], ["high", None, None]]


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        *(
            ("openai", each)
            for each in ("abort", "repetition", "error", "aborted", "insufficient_system_resource")
        ),
        *(("anthropic", each) for each in ("pause_turn", "schema_enforcement_failed")),
    ],
)
async def test_a_reply_that_the_server_gave_up_on_is_never_a_success(scope, server, waits, reason):
    """The reasons are those of vLLM's and DeepSeek's APIs, and of anthropic/types/message.py."""
    server.script = [Answer(["Half a", bash("touch half")], stop=reason)]
    with pytest.raises(sp.ModelError, match=f"gave up, with the reason {reason}"):
        await scope.run(work)
    assert not commits(scope, "shell.intent")
    server.script = ["Whole."]
    assert await scope.resume() == "Whole."


async def test_a_whole_response_that_failed_is_no_reply(server, waits):
    server.script = [Raw(200, {"status": "cancelled", "output": []})]
    with pytest.raises(sp.ModelError, match="status cancelled"):
        await complete("openai-responses:test")


def lines(*events, end="\n"):
    return end.join(f"data:{json.dumps(event)}" for event in events)


@pytest.mark.parametrize(
    ("provider", "loose"),
    [
        ("openai", stream(TEXT, "[DONE]")),
        ("openai", stream(TEXT, END)),
        ("openai", Raw(200, lines(TEXT, END), {"content-type": "text/event-stream"})),
        ("openai", Raw(200, ": hello\n\n" + lines(TEXT, END, end="\n\n"), {"content-type": "text/plain"})),
        ("openai", Answer("Whole.", drop=1)),
        ("anthropic", Answer("Whole.", drop=1)),
        (
            "anthropic",
            stream(
                {"type": "message_start", "message": {"id": "a"}},
                {
                    "type": "content_block_start",
                    "index": 0,
                    "content_block": {"type": "text", "text": "Whole."},
                },
                {"type": "message_stop"},
            ),
        ),
    ],
    ids=[
        "no-reason",
        "no-done",
        "no-blank-lines",
        "other-type",
        "no-usage",
        "no-message-stop",
        "no-stop-reason",
    ],
)
async def test_a_whole_reply_from_a_loose_server_is_accepted(server, provider, loose):
    server.script = [loose]
    reply = await complete(f"{provider}:test")
    assert (reply.message.content, reply.stop, len(server.requests)) == ("Whole.", "", 1)


async def test_a_stream_with_no_ending_at_all_is_not(server, waits):
    server.script = [stream(TEXT)]
    with pytest.raises(sp.ModelError, match=r"broke off its reply 3 times \(no finish_reason\)"):
        await complete("openai:test")


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        ("openai:test", fault(400, "Input tokens exceed the configured limit of 272000 tokens.")),
        ("azure:gpt-4.1", Raw(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})),
        ("bedrock:test", Raw(400, {"message": "Input is too long for requested model."})),
        ("vertex:test", fault(413, "Prompt is too long")),
        (
            "gemini:test",
            Raw(400, [{"error": {"message": "The input token count (9) exceeds the maximum number (8)."}}]),
        ),
        ("deepseek:test", fault(400, "This model's maximum context length is 8 tokens.")),
        (
            "openrouter:test",
            stream({"error": {"message": "This endpoint's maximum context length is 8 tokens."}}),
        ),
        ("local:test", Raw(500, {"error": {"type": "exceed_context_size_error", "message": "Too long."}})),
        (
            "local:test",
            Raw(400, {"message": "The prompt (length 9) is longer than the maximum model length of 8."}),
        ),
        ("local:test", fault(400, "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).")),
    ],
)
async def test_each_servers_full_context_is_recognised(server, reach, model, refusal):
    server.script = [refusal]
    with pytest.raises(ContextFull):
        await complete(reach(model))
    assert len(server.requests) == 1


async def test_a_limit_on_tokens_a_minute_is_no_full_context(server, waits):
    in_turn(server, fault(429, "Input tokens exceed the rate limit. Reduce the context length."), "Done.")
    assert (await complete("openai:test")).message.content == "Done."
