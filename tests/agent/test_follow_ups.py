"""A finished agent goes on in the same conversation when it is given a note."""

import pytest
from helpers import call, cli, json_value
from model_server import Answer
from models.support import bash, prompt_bytes, question, turns, work

import shepherd as sp

one_format = pytest.mark.parametrize("provider", ["openai"])


async def test_a_follow_up_keeps_the_conversation(scope, server):
    server.script = [bash("echo one >> n"), "First.", bash("cat n"), "Second.", "Third."]
    assert await scope.run(work.options(max_turns=2)) == "First."
    end = scope.head
    await scope.sh("echo between >> n")
    await scope.inject("And again.")
    assert await scope.resume() == "Second."  # It has two turns of its own.
    assert prompt_bytes(server.sent[2]).startswith(prompt_bytes(server.sent[1]))
    assert [each.content for each in scope.messages()[4:]] == [
        *("First.", "And again.", "", "one\nbetween", "Second.")
    ]
    await scope.inject("Once more.")
    assert await scope.resume() == "Third."
    assert await scope.resume() == "Third."
    assert await (await scope.fork(end)).resume() == "First."
    replayed = await scope.replay()
    assert (replayed.result, replayed.diverged_at, len(server.sent)) == ("Third.", None, 5)


@one_format
async def test_a_follow_up_resumes_from_each_of_its_steps(scope, server):
    server.script = ["First.", bash("echo x >> n"), "Second."]
    await scope.run(work)
    await scope.inject("Go on.")
    noted = scope.head.index
    await scope.resume()
    for commit in scope.log(noted):
        fork = await scope.fork(commit)
        assert await fork.resume() == "Second."
        assert await fork.read("n") == b"x\n"


async def test_a_typed_agent_gives_another_result_and_a_meta_agent_can_ask_for_it(project):
    @sp.task
    async def count() -> int:
        """Count."""

    @sp.task
    async def insist() -> list[int]:
        worker = await sp.current().fork()
        first = await worker.run(count)
        await worker.inject("Count again.")
        return [first, await worker.resume()]

    model = sp.ScriptedModel([call("finish", result=1), call("finish", result=2)])
    async with sp.open(project, model=model) as root:
        assert await root.run(insist) == [1, 2]
        assert (await root.replay()).diverged_at is None


@one_format
async def test_a_python_body_takes_no_follow_up(scope, server):
    server.script = ["Because."]
    await scope.run(question)
    await scope.inject("Why that?")
    with pytest.raises(sp.ShepherdError, match="no unfinished task"):
        await scope.resume()


def test_on_the_command_line(project, server):
    def status():
        return {each["name"]: each["status"] for each in json_value(project, "ls")}["b"]

    server.script = ["First.", "Second.", "Third.", Answer("Four", stop="length"), "Fourth."]
    cli(project, "run", "One.", "--name", "b", "--model", "openai:test")
    assert cli(project, "resume", "b", "--note", "Two.", "-q").stdout == "Second.\n"
    assert cli(project, "run", "Three.", "--name", "b", "-q").stdout == "Third.\n"
    assert [each["content"] for each in turns(server.requests[-1])][1::2] == ["One.", "Two.", "Three."]
    assert "shepherd resume c" in cli(project, "fork", "b", "c", "--note", "Four.").stdout

    cli(project, "run", "Four.", "--name", "b", "--max-turns", "1", status=1)
    assert status() == "unfinished"
    assert cli(project, "run", "Afresh.", "--name", "c", "--system", "Be brief.", "-q").stdout == "First.\n"
