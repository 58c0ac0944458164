"""A conversation that outgrows the model's context."""

import json
import re

import pytest
from helpers import call, cli, commits, png
from model_server import Answer, fault
from models.support import bash, prompt_bytes, work

import shepherd as sp

one_format = pytest.mark.parametrize("provider", ["openai"])


class Counting:
    """A script that counts to `turns`, one long output at a time, in a context of `window` tokens.

    It knows how far it has come only from the request, so it starts again if a compaction loses that.
    """

    def __init__(self, turns, window=16_000, lines=1200, summary="SUMMARY of the counting."):
        self.turns, self.window, self.lines, self.summary = turns, window, lines, summary
        self.refused = 0

    def __call__(self, body):
        text = json.dumps(body)
        tokens = len(text) // 3
        if tokens > self.window and body["model"] != "large":
            self.refused += 1
            return fault(400, f"prompt is too long: {tokens} tokens > {self.window} maximum")
        if "tools" not in body:
            return Answer(self.summary, input=tokens)
        done = max(map(int, re.findall(r"reached (\d+)", text)), default=0)
        command = f"seq {self.lines}; echo x >> tally; echo reached $(wc -l < tally)"
        return Answer(bash(command) if done < self.turns else "Counted.", input=tokens)


def compactions(scope):
    return [commit for commit in commits(scope, "model.intent") if commit.event.compaction]


def request_number(scope, intent):
    return commits(scope, "model.intent").index(intent)


@pytest.mark.timeout(900)
async def test_a_long_run_ends_well_and_its_forks_keep_their_prefix(scope, server, scale):
    turns = scale(16, 300)
    server.script = script = Counting(turns)
    assert await scope.run(work.options(max_turns=turns + 1)) == "Counted."
    assert await scope.read("tally") == b"x\n" * turns
    made, sent = compactions(scope), list(server.sent)
    # Nothing says how large the context is, so a refusal is how the agent learns it, once.
    assert script.refused == 1 < len(made)

    calls = commits(scope, "model.intent")
    middle = request_number(scope, made[len(made) // 2])
    for number in (middle - 1, middle + 1, middle + 2):
        fork = await scope.fork(calls[number].parents[0])
        await fork.inject("Take care.")
        with fork.budget(calls=1), pytest.raises(sp.LimitExceeded):
            await fork.resume()
        assert prompt_bytes(server.sent[-1]).startswith(prompt_bytes(sent[number]))
        assert b"Take care." in server.sent[-1]

    asked = len(server.sent)
    assert (await scope.replay()).diverged_at is None
    assert len(server.sent) == asked


@one_format
async def test_a_fork_from_before_a_compaction_has_the_whole_conversation(scope, server):
    server.script = script = Counting(8)
    await scope.run(work.options(context_window=16_000))
    assert script.refused == 0
    (compaction,) = compactions(scope)
    assert compaction.event.compaction.window == 16_000
    assert "SUMMARY of the counting." in scope.messages()[1].content
    assert not any(message.content.endswith("reached 1") for message in scope.messages())

    before = await scope.fork(compaction.parents[0], model="openai:large")
    assert await before.resume(work.options(context_window=1_000_000)) == "Counted."
    assert compactions(before) == []
    results = [message.content.split()[-1] for message in before.messages() if message.role == "tool"]
    assert results == list("12345678")


@one_format
async def test_a_run_resumes_from_each_step_around_a_compaction(scope, server):
    server.script = Counting(3, window=6000)
    await scope.run(work)
    first = compactions(scope)[0].index
    assert scope.log()[first - 1].event.kind == "abort"
    for commit in scope.log()[first - 3 : first + 3]:
        fork = await scope.fork(commit)
        assert await fork.resume() == "Counted."
        assert [each.event for each in fork.log()] == [each.event for each in scope.log()]


@one_format
async def test_one_output_that_is_larger_than_the_context_is_cut(scope, server):
    server.script = Counting(2, window=3000, lines=20_000)
    assert await scope.run(work) == "Counted."
    assert await scope.read("tally") == b"x\nx\n"


@one_format
@pytest.mark.parametrize("summary", ["", bash("rm README")])
async def test_a_model_that_gives_no_summary_does_not_end_the_run(scope, server, summary):
    server.script = Counting(4, window=6000, summary=summary)
    assert await scope.run(work.options(context_window=6000)) == "Counted."
    assert re.search(r"<summary_of_your_work>\n.*seq 1200", scope.messages()[1].content, re.DOTALL)
    assert await scope.read("README")


@one_format
async def test_a_task_that_does_not_fit_by_itself_stops_resumably(scope, server):
    server.script = Counting(1, window=2000)
    with pytest.raises(sp.LimitExceeded, match="no longer fits the context"):
        await scope.run(work, "Count. " * 2000)
    assert len(server.requests) == 1
    assert await (await scope.fork(model="openai:large")).resume() == "Counted."


@one_format
async def test_the_users_notes_outlast_a_compaction(scope, server):
    server.script = Counting(1, window=6000)
    await scope.run(work)
    server.script.turns = 5
    await scope.inject("Now count to five.")
    assert await scope.resume() == "Counted."
    assert compactions(scope)
    assert "Tidy up." in scope.messages()[1].content
    assert "Now count to five." in scope.messages()[1].content


async def test_a_model_object_says_its_window_and_the_latest_image_is_kept(project):
    def reply(request):
        if not request.tools:
            return "Summary."
        if request.messages[-1].images:
            return "Seen."
        return call("read_file", path="plot.png") if request.turn == 4 else call("bash", command="seq 3100")

    (project / "plot.png").write_bytes(png())
    model = sp.ScriptedModel(reply)
    model.context_window = 20_000
    async with sp.open(project, model=model) as scope:
        assert await scope.run(work) == "Seen."
        assert len(compactions(scope)) == 1
        assert [image.data for image in scope.messages()[1].images] == [png()]


def test_a_listed_model_compacts_before_it_is_refused(project, server):
    server.script = script = Counting(5, window=8192)
    done = cli(project, "run", "Count.", "--model", "openai:gpt-4")
    assert "compacting a conversation of about" in done.stdout
    assert script.refused == 0
