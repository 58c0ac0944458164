"""`shepherd log`, by turns."""

import re

import pytest
from crew import implement
from helpers import call, cli

import shepherd as sp
from shepherd.presentation.rows import rows_of


@sp.task
async def scout(question: str) -> str:
    """Look around."""


def script(request):
    if "Look around" in str(request.messages):
        return [call("bash", command="touch found"), "Seen."][request.turn]
    if request.turn == 1 and "Otherwise." in str(request.messages):
        return "Fine."
    return [["Reading.", call("bash", command="cat nothing")], call("scout", question="Where?"), "Done."][
        request.turn
    ]


@pytest.fixture
async def root(project):
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        await root.run(implement.options(tools=[scout]), "Find it.")
        yield root


def lines(project, *args):
    return [
        re.sub(r" *@\S+ +", " ", line, count=1) for line in cli(project, "log", *args).stdout.splitlines()
    ]


async def test_a_turn_is_one_row_with_its_subagents_under_it(root, project):
    _, task, one, two, asked, *subagent, three, done = lines(project, "main")
    assert "implement(" in task and done.split() == ["●", "done", "(main)", "Done."]
    assert one.startswith("● t1     Reading. · $ cat nothing (exit 1: cat: nothing: No such")
    assert two == '● t2     scout(question="Where?")' and "Where?" in asked and three == "● t3     Done."
    assert subagent == ["│ sub    $ touch found · changed found", "│ sub    Seen."]
    assert sorted(commit.index for row in rows_of(root.log()) for commit in row.commits) == [
        *range(len(root.log()))
    ]


async def test_a_turn_opens_into_its_commits(root, project):
    kinds = re.findall(r"\w+\.\w+", cli(project, "log", "main", "--turn", 1).stdout)
    assert kinds == ["model.intent", "model.outcome", "shell.intent", "shell.outcome"]
    assert "touch found" in cli(project, "log", "main", "--turn", 2).stdout
    assert "run from 1 to 3" in cli(project, "log", "main", "--turn", 4, status=1).stderr


async def test_a_fork_within_a_turn_has_a_row_for_its_own_part(root, project):
    fork = await root.fork("main@4", name="other")
    await fork.inject("Otherwise.")
    await fork.resume()
    own = [line.split()[2] for line in lines(project) if line.startswith("│ ●")]
    assert own == ["note", "t1", "t2", "done"]
