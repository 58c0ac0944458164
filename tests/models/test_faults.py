"""Outages, rejections and bad settings: one clear error, a resumable branch, and no key in the record."""

import socket
import sys

import pytest
from model_server import KEY, Answer, Raw, fault, turn
from models.support import bash, commits, in_turn, question, tool_results, work

import shepherd as sp
from shepherd.models.retries import TRIES
from shepherd.trace import codec

pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture
def variables(provider):
    return "ANTHROPIC" if provider == "anthropic" else "OPENAI"


async def test_a_missing_key_is_named(scope, monkeypatch, variables):
    monkeypatch.delenv(f"{variables}_API_KEY")
    monkeypatch.delenv(f"{variables}_BASE_URL")
    with pytest.raises(sp.ModelError, match=f"{variables}_API_KEY is not set. Export it"):
        await scope.run(work)


async def test_a_local_server_needs_no_key(scope, server, monkeypatch, variables):
    monkeypatch.delenv(f"{variables}_API_KEY")
    server.script = ["Because."]
    assert await scope.run(question) == "Because."


@pytest.mark.parametrize("provider", ["openai"])
async def test_malformed_settings_are_named_and_not_quoted(scope, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\nmore")
    with pytest.raises(sp.ModelError, match="OPENAI_API_KEY holds a character") as raised:
        await scope.run(question)
    assert "secret" not in str(raised.value)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for url in ("127.0.0.1:8080", "http://", "http://127.0.0.1:port/v1", "http://[::1"):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        with pytest.raises(sp.ModelError, match="OPENAI_BASE_URL is not a URL"):
            await scope.resume()


async def test_an_unreachable_server_is_named_without_its_password(scope, monkeypatch, variables):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv(f"{variables}_BASE_URL", f"http://me:hunter2@{address}")
        with pytest.raises(
            sp.ModelError, match=f"at http://{address} cannot be reached.*_BASE_URL"
        ) as raised:
            await scope.run(work)
    assert "hunter2" not in str(raised.value)


async def test_an_outage_leaves_a_branch_that_resumes(project, server, provider):
    healthy = [bash("echo once >> count"), bash("cat count"), "Done."]
    server.script = [healthy[0], fault(503, "overloaded")]
    async with sp.open(project, branch="b", model=f"{provider}:test") as root:
        with pytest.raises(sp.ModelError, match=r"answered 503 \(overloaded\). Wait a while, then resume"):
            await root.run(work)
    assert [turn(body) for body in server.requests] == [0] + [1] * TRIES["busy"]
    server.script = healthy
    async with sp.open(project, branch="b") as root:
        assert await root.resume() == "Done."
        assert root.usage.calls == 3
    assert tool_results(server.requests[-1])[-1][1] == "once"


async def test_retry_after_is_honoured(scope, server, waits):
    in_turn(server, fault(429, retry_after=17), "Because.")
    assert await scope.run(question) == "Because."
    assert 17 <= max(waits) <= 17 * 1.25


async def test_a_broken_stream_is_asked_for_again(scope, server):
    in_turn(server, Answer(["Half", bash("touch half")], drop=3), "Whole.")
    assert await scope.run(work) == "Whole."
    assert server.sent[0] == server.sent[1]
    assert not commits(scope, "shell.intent")


@pytest.mark.parametrize("provider", ["anthropic"])
async def test_a_stream_that_keeps_failing_gives_the_servers_reason(scope, server):
    event = 'data: {"type": "error", "error": {"type": "api_error", "message": "Internal"}}\n\n'
    server.script = [Raw(200, event, {"content-type": "text/event-stream"})]
    with pytest.raises(sp.ModelError, match=r"broke off its reply 3 times \(Internal\)"):
        await scope.run(question)


async def test_rejections_are_explained_and_not_retried(scope, server, variables):
    for item, advice in [
        (fault(401), f"answered 401 .* Check {variables}_API_KEY"),
        (fault(404), "answered 404 .* Check the model's name"),
        (Raw(200, "<html>A login page</html>", {"content-type": "text/html"}), "not in this API's format"),
        (Raw(200, {"hello": "world"}), "not in this API's format"),
    ]:
        in_turn(server, item)
        with pytest.raises(sp.ModelError, match=advice):
            await scope.run(question)
        assert len(server.requests) == 1


@pytest.mark.parametrize("provider", ["openai"])
async def test_a_rejected_setting_can_be_changed_on_resuming(scope, server):
    server.script = lambda body: (
        fault(400, "temperature is out of range") if body["temperature"] > 1 else "Done."
    )
    with pytest.raises(sp.ModelError, match="temperature is out of range"):
        await scope.run(work.options(temperature=2))
    assert await scope.resume(work.options(temperature=1)) == "Done."
    assert commits(scope, "model.outcome")[0].info["settings"] == {"temperature": 1}


@pytest.mark.parametrize(
    ("provider", "full"),
    [
        ("anthropic", fault(400, "prompt is too long: 210000 tokens > 200000 maximum")),
        ("openai", fault(400, "request (9000 tokens) exceeds the available context size (8192 tokens)")),
        (
            "openai-responses",
            Raw(
                200,
                'data: {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}\n\n',
                {"content-type": "text/event-stream"},
            ),
        ),
    ],
)
async def test_a_full_context_resumes_with_a_larger_model(scope, server, provider, full):
    server.script = lambda body: [bash("ls"), "Done." if body["model"] == "large" else full][turn(body)]
    with pytest.raises(sp.LimitExceeded, match=r"no longer fits the context .* Resume with a larger model"):
        await scope.run(work)
    assert len(server.requests) == 2
    assert await (await scope.fork(model=f"{provider}:large")).resume() == "Done."


async def test_a_refusal_ends_the_task_with_its_reason(scope, server):
    server.script = [Answer("Not that.", stop="refusal")]
    with pytest.raises(sp.ShepherdError, match="The model refused: Not that"):
        await scope.run(work)
    assert commits(scope, "model.outcome")[0].event.stop == "refusal"


async def test_nothing_in_a_cut_off_reply_is_run(scope, server):
    server.script = [Answer([bash("touch a"), ("bash", '{"command": "rm -')], stop="length"), "Done."]
    assert await scope.run(work) == "Done."
    assert not commits(scope, "shell.intent")
    assert ["cut off" in text for _, text in tool_results(server.requests[1])] == [True, True]


async def test_keys_reach_neither_the_sandbox_nor_the_record(scope, server):
    @sp.task
    async def careless() -> str:
        seen = await work()
        try:
            await sp.ask("Again?")
        except sp.ModelError as error:
            await sp.sh("true")
            return f"{seen} {error}"

    in_turn(server, bash("env; cat /proc/*/environ"), "Done.", fault(401, f"Incorrect API key: {KEY}"))
    assert "Incorrect API key: [key]" in await scope.run(careless)
    assert KEY in str(server.headers[0])
    record = codec.encode([(commit.event, commit.info, commit.shell) for commit in scope.log()])
    assert b"PATH=" in record
    assert KEY.encode() not in record


async def test_a_custom_models_error_leaves_the_task_resumable(project):
    class Flaky:
        up = False

        async def complete(self, request):
            if not self.up:
                raise ConnectionError("down")
            return sp.Reply(sp.Message("assistant", "Because."))

    async with sp.open(project, model=(model := Flaky())) as root:
        with pytest.raises(ConnectionError):
            await root.run(question)
        model.up = True
        assert await root.resume() == "Because."


async def test_no_model_an_unknown_one_and_a_missing_extra(root, monkeypatch):
    with pytest.raises(sp.ModelError, match="needs a model and none is set"):
        await root.run(question)
    with pytest.raises(sp.ModelError, match=r"names no model\. Write one of: anthropic:NAME"):
        await root.fork(model="gpt-4o")
    monkeypatch.setitem(sys.modules, "shepherd.models.hf_sampler", None)
    with pytest.raises(sp.ModelError, match="hf extra"):
        await (await root.fork(model="hf:test")).resume()
