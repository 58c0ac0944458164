"""`compress`, with a scripted agent and advisor."""

import json

import pytest
from helpers import call, cli, json_value
from model_server import ModelServer, turn

import shepherd as sp
from shepherd.meta import compress

CHECK = "grep -q 42 answer"
WAYS = {
    "": ["ls", "ls src", "ls -a", "echo 42 > answer"],
    "short": ["ls", "echo 42 > answer; cd src"],
    "wrong": ["ls", "echo 41 > answer"],
    "as long": ["ls", "true", "true", "echo 42 > answer"],
    "endless": ["true"] * 50,
}


@sp.task
async def work() -> str:
    """Write the answer."""


def agent(request):
    way = WAYS[
        next((each.content for each in request.messages if each.content in WAYS and each.role == "user"), "")
    ]
    return call("bash", command=way[request.turn]) if request.turn < len(way) else "Done."


async def test_only_a_run_that_passes_in_fewer_calls_is_kept(project):
    hints, read = [(2, "wrong"), (2, "as long"), (2, "endless"), (9, "short"), (2, "short")], []

    def advisor(request):
        read.append(request.messages[-1].content)
        return json.dumps(dict(zip(("call", "hint"), hints.pop(0), strict=True)) if hints else None)

    async with sp.open(project, branch="run", model=sp.ScriptedModel(agent)) as root:
        with pytest.raises(sp.ShepherdError, match="no finished task"):
            await compress(root, CHECK)
        await root.run(work)
        with pytest.raises(sp.ShepherdError, match="check fails"):
            await compress(root, "false")
        head, report = root.head, await compress(root, CHECK, model=sp.ScriptedModel(advisor), attempts=9)
        assert root.head == head

    assert [each.kept for each in report.attempts] == [False, False, False, False, True]
    assert (report.calls_before, report.calls_after) == (5, 3)
    assert report.usage.calls == 6 + 2 + (3 + 4) + (3 + 4) + 2
    assert "[command] ls src" in read[0]
    assert "the check failed" in read[1]
    with sp.Store(project) as store:
        assert list(store.branches()) == ["run", report.branch]
        assert store.commit(report.branch).read("answer") == b"42\n"


async def test_if_the_last_call_is_named_the_agent_restarts_one_earlier(project):
    def brief(request):
        return "Done." if request.messages[-1].content == "Stop." else agent(request)

    async with sp.open(project, model=sp.ScriptedModel(brief)) as root:
        await root.run(work)
        report = await compress(root, "true", model=sp.ScriptedModel(['{"call": 5, "hint": "Stop."}']))
    assert (report.calls_before, report.calls_after) == (5, 4)


async def test_an_advisor_that_answers_in_prose_uses_up_one_attempt(project):
    def advisor(request):
        has_failed = "did not help" in request.messages[-1].content
        return '{"call": 2, "hint": "short"}' if has_failed else "The agent listed too much."

    async with sp.open(project, model=sp.ScriptedModel(agent)) as root:
        await root.run(work)
        report = await compress(root, CHECK, model=sp.ScriptedModel(advisor), attempts=2)
    assert [each.kept for each in report.attempts] == [False, True] and report.calls_after == 3


def test_the_command(project):
    def reply(body):
        if "== Call" in (text := json.dumps(body)):
            return '{"call": 1, "hint": "short"}'
        way = WAYS["short" if '"short"' in text else ""]
        return ("bash", {"command": way[turn(body)]}) if turn(body) < len(way) else "Done."

    with ModelServer(reply) as server:
        cli(project, "run", "Write the answer.", "--name", "b", "--model", "openai:test", env=server.env)
        report = json_value(project, "compress", "b", "--check", CHECK, env=server.env)
    assert (report["calls_before"], report["calls_after"]) == (5, 3)
    assert [each["name"] for each in json_value(project, "ls")] == ["b", report["branch"]]
