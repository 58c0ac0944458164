"""Counterfactual replay, reuse, bisect and divergence."""

import itertools

import pytest
from helpers import call, commits

import shepherd as sp


class Counting:
    """Gives a new sample at each call."""

    def __init__(self, name="counting"):
        self.name, self.asked, self._numbers = name, [], itertools.count()

    async def complete(self, request):
        self.asked.append(request.messages[-1].content)
        return sp.Reply(sp.Message("assistant", f"{self.name}{next(self._numbers)}"))


def flow(*steps):
    @sp.task
    async def work() -> list[str]:
        return [(await sp.sh(s[1:])).stdout if s[0] == "$" else await sp.ask(s) for s in steps]

    return work


@pytest.fixture
async def counted(project):
    async with sp.open(project, model=(model := Counting())) as root:
        yield root, model


async def test_an_unedited_task_calls_nothing(counted):
    root, model = counted
    result = await root.run(flow("a", "$echo $RANDOM$RANDOM", "b"))
    again = await root.replay()
    assert (again.result, again.diverged_at, again.scope.head) == (result, None, root.head)
    assert model.asked == ["a", "b"]


async def test_an_edit_forks_at_the_first_intent_that_differs(counted):
    root, model = counted
    await root.run(flow("a", "$touch f", "b", "c"))
    head = root.head
    done = await root.replay(flow("a", "$touch f", "B", "c"))
    assert done.diverged_at == commits(root, "model.intent")[1]
    assert model.asked == ["a", "b", "c", "B", "c"]
    assert done.result == ["counting0", "", "counting3", "counting4"]
    assert root.head == head
    assert root.divergence(done.scope).ours == done.diverged_at
    assert await done.scope.read("f") == b""


async def test_another_model_forks_at_the_first_call(counted):
    root, _ = counted
    first = await root.run(flow("$echo $RANDOM$RANDOM", "a"))
    done = await root.replay(model=Counting("other"))
    assert done.result == [first[0], "other0"]


async def test_reuse_hands_out_each_sample_once(counted):
    root, model = counted
    await root.run(flow("a", "same", "same"))
    done = await root.replay(flow("A", "same", "same", "same"), reuse=True)
    assert done.result == ["counting3", "counting1", "counting2", "counting4"]
    assert (done.reused, model.asked[3:]) == (2, ["A", "same"])


@pytest.mark.parametrize(
    ("edit", "reused"), [("$true", True), ("$touch other", False), ("$export A=1", False)]
)
async def test_a_command_is_reused_only_on_the_same_tree_and_shell(root, edit, reused):
    dice = "$head -c 12 /dev/urandom | base64 | tee f"
    first = await root.run(flow("$:", dice))
    done = await root.replay(flow(edit, dice), reuse=True)
    assert (done.result[1] == first[1]) == reused
    assert (await done.scope.read("f")).decode() == done.result[1]


@pytest.mark.parametrize(("tier", "calls"), [("pure", 1), ("reversible", 2)])
async def test_only_pure_tools_are_reused(root, tier, calls):
    made = []

    @sp.tool(tier=tier)
    async def lookup() -> None:
        made.append(1)

    def body(command):
        @sp.task
        async def work() -> None:
            await sp.sh(command)
            await lookup()

        return work

    await root.run(body("true"))
    await root.replay(body("false"), reuse=True)
    assert len(made) == calls


async def test_an_edited_agent_prompt_diverges_at_its_first_call(project):
    @sp.task
    async def agent() -> str:
        """Work."""

    model = sp.ScriptedModel([call("bash", command="touch f"), "Done."])
    async with sp.open(project, model=model) as root:
        await root.run(agent)
        assert (await root.replay(agent.options(system="Be brief."))).diverged_at == root.log()[2]


async def test_there_must_be_a_task_to_replay_or_resume(root):
    for attempt in (root.replay(), root.resume()):
        with pytest.raises(sp.ShepherdError, match="task"):
            await attempt


async def test_bisect_finds_the_breaking_step_and_leaves_no_branch(project, root):
    for step in range(12):
        await root.sh("rm README" if step == 7 else f"touch f{step}")
    assert await root.bisect("test -e README") == commits(root, "shell.outcome")[7]
    assert await root.bisect("true") is None
    with sp.Store(project) as store:
        assert list(store.branches()) == ["main"]
