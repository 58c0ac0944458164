"""OpenTelemetry's spans tell of errors, true times and each token once, in requests of bounded size."""

import json
import time

import pytest
from crew import implement
from helpers import cli, store_of
from model_server import KEY, Answer, fault

import shepherd as sp


def requests(project, ref, *flags):
    return cli(project, "export", ref, "--format", "otel", *flags).stdout.splitlines()


def spans(project, ref, *flags):
    scopes = (
        json.loads(line)["resourceSpans"][0]["scopeSpans"][0] for line in requests(project, ref, *flags)
    )
    return [
        {**span, **{each["key"]: next(iter(each["value"].values())) for each in span["attributes"]}}
        for scope in scopes
        for span in scope["spans"]
    ]


def calls(found):
    return [span for span in found if span["name"].startswith("chat")]


def tokens(found):
    once = {(span["traceId"], span["spanId"]): span for span in found}
    return sum(int(span.get("gen_ai.usage.input_tokens", 0)) for span in once.values())


async def test_errors_have_their_types_and_a_resumed_call_leaves_out_the_pause(project, server):
    server.script = [Answer(("bash", {"command": "exit 3"}), written=7), fault(400, f"Not with {KEY}")]
    async with sp.open(project, model="anthropic:test") as root:
        with pytest.raises(sp.ModelError):
            await root.run(implement, "Go.")
        stopped = spans(project, "main")
        assert [span.get("error.type") for span in stopped] == [
            "ModelError",
            "ModelError",
            None,
            "3",
            "ModelError",
        ]
        assert "400" in stopped[-1]["status"]["message"] and root.head.annotations == {}
        assert int(stopped[-1]["endTimeUnixNano"]) > int(stopped[-1]["startTimeUnixNano"])
        assert stopped[2]["gen_ai.usage.cache_write.input_tokens"] == "7"
        server.script[1] = "Done."
        resumed = time.time_ns()
        await root.resume()
    _, failed, answered = calls(whole := spans(project, "main"))
    assert failed == stopped[-1] and "status" not in answered and "status" not in whole[1]
    assert int(failed["endTimeUnixNano"]) < resumed < int(answered["startTimeUnixNano"])
    assert not any(KEY.encode() in file.read_bytes() for file in store_of(project).glob("store.db*"))


async def test_a_fork_and_a_longer_branch_repeat_no_token(project, server):
    server.script = [("bash", {"command": "true"}), "Done."]
    async with sp.open(project, model="openai:test") as root:
        await root.step(implement, "Go.")
        early, sent = spans(project, "main"), root.head.id
        await root.resume()
        asked_again = next(commit for commit in reversed(root.log()) if commit.event.kind == "model.intent")
        await (await root.fork(asked_again, name="fork")).resume()
    assert (
        tokens(early + spans(project, "main") + spans(project, "fork")) == 100 * len(server.requests) == 300
    )
    assert len(calls(spans(project, "main", "--base", sent))) == 1
    assert len(calls(spans(project, "fork", "--base", "main"))) == 1


async def test_requests_are_of_bounded_size_and_content_can_be_left_out(root, project):
    for _ in range(45):
        await root.sh("seq 100000; echo private")
    lines = requests(project, "main")
    assert len(lines) > 1 and max(len(line.encode()) for line in lines) <= 1 << 20
    found = spans(project, "main")
    assert len(found) == 46 and json.loads(found[1]["gen_ai.tool.call.result"])["stdout"].endswith(
        "private\n"
    )
    assert "schemaUrl" in lines[1] and "private" not in "".join(requests(project, "main", "--no-content"))
