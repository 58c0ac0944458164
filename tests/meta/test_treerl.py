"""Tree sampling and its advantages, with scripted policies whose token ids are bytes."""

import math
import random
import re
from dataclasses import dataclass
from statistics import fmean

import pytest
from faults import KILLABLE, Faults
from helpers import seeds
from model_server import ModelServer
from roots import make_task

import shepherd as sp
from shepherd.errors import with_status
from shepherd.meta.treerl import Choice, Credit, Sampler, advantages
from shepherd.suites import Example, HarborSuite, Score, TerminalSuite, evaluate

END = 256


class Policy:
    """`say` takes the request and a random generator, and gives a text, or a text and its tokens' logprob."""

    name = "bytes"

    def __init__(self, say):
        self.say, self.calls = say, 0

    async def complete(self, request):
        self.calls += 1
        said = request.forced or self.say(request, random.Random(f"{request.seed}/{request.turn}"))
        text, logprob = said if isinstance(said, tuple) else (said, -1.0)
        prompt = [token for each in request.messages for token in (*each.content.encode(), END)]
        sampled = [*text.encode(), END]
        info = {"prompt_offset": 0, "new_prompt_token_ids": prompt, "completion_token_ids": sampled}
        info |= {"logprobs": [logprob] * len(sampled), **({"forced": True} if request.forced else {})}
        return sp.Reply(sp.Message("assistant", text), info=info)


def fenced(command):
    return f"```bash\n{command}\n```"


@sp.task(text_mode=True, system="Go.", max_turns=3)
async def agent(instruction: str) -> str:
    """Do it."""


@dataclass(frozen=True, kw_only=True)
class Tally(Example):
    """The reward is the share of three lines of a file that are 1."""

    async def check(self, scratch):
        return Score((await scratch.sh("cat tally")).stdout.count("1") / 3)


TALLY = [Tally(name="tally", instruction="Count.")]


def coin(request, draw):
    return fenced(f"echo {draw.randrange(2)} >> tally; cat tally")


def fixed(turn):
    async def choose(root):
        return Choice(turn)

    return choose


def test_advantages_are_the_papers():
    first, second = advantages([1, 0], [[1, 0, 0], []])
    assert (first.prefix, first.suffix) == (0.5, [0.5, 0.5, -0.5, -0.5])
    assert (second.prefix, second.suffix) == (-0.5, [0])
    first, second = advantages([3, 0], [[1], [0, 0]], standardize=True)
    assert (first.prefix, first.suffix, second.prefix, second.suffix) == (1, [1, -1], -1, [0, 0, 0])
    for equal in advantages([0.1] * 3, [[0.1, 0.1]] * 3, standardize=True):
        assert [equal.prefix, *equal.suffix] == [0] * 4
    for roots, branches in [([1], []), ([math.nan], [[]]), ([1], [[None]]), ([1], [1])]:
        with pytest.raises(sp.InvalidValue):
            advantages(roots, branches)


def test_a_prefix_can_be_judged_by_the_value_that_its_forks_estimate_and_be_weighted():
    groups = [[1, 0, 0, 0], [0, 1, 1, 1], [0.5]]
    assert Credit().advantages(groups) == advantages([1, 0, 0.5], [[0, 0, 0], [1, 1, 1], []])
    lucky, unlucky, alone = Credit("value", prefix_weight=2).advantages(groups)
    assert (lucky.prefix, unlucky.prefix, alone.prefix) == (-0.5, 0.5, 0)
    assert lucky.suffix == [0.75, -0.25, -0.25, -0.25]
    assert [each.prefix for each in Credit(prefix_weight=0).advantages([[1, 0], [0]])] == [0, -0.5]
    assert Credit("siblings").advantages([*groups, [1]]) == Credit(prefix_weight=0).advantages([*groups, [1]])
    for bad in (("best",), ("paper", -1), ("paper", math.nan)):
        with pytest.raises(sp.InvalidValue):
            Credit(*bad)


async def test_branches_share_tokens_and_files_up_to_the_turn_and_the_prefix_trains_once(project):
    async with sp.open(project, branch="rl", model=(policy := Policy(coin))) as root:
        batch = await Sampler(root, agent, roots=3, branches=2, choose=fixed(1), keep=True).sample(
            TALLY, seed=1
        )
    assert policy.calls == 1 + 3 * (3 + 2 * 2)
    sequences = batch.sequences(standardize=False)
    assert sum(sum(each.mask) for each in sequences) == batch.generated
    given = advantages(
        [t.root.reward for t in batch.trees], [[b.reward for b in t.branches] for t in batch.trees]
    )
    assert any(each.prefix for each in given) and any(any(each.suffix) for each in given)
    for sequence in sequences:
        tree, own = batch.trees[sequence.root], given[sequence.root]
        rollout = [tree.root, *tree.branches][sequence.branch]
        assert rollout.turns[1].prompt == tree.root.turns[1].prompt
        trained = bytes(
            t for t, m in zip(sequence.tokens, sequence.mask, strict=True) if m and t != END
        ).decode()
        written = rollout.head.read("tally").decode().split()
        assert trained == "".join(fenced(f"echo {n} >> tally; cat tally") for n in written[rollout.first :])
        assert written[0] == tree.root.head.read("tally").decode()[0]
        size = len(rollout.turns[0].sampled)
        expected = [own.prefix] * size * (not sequence.branch) + [own.suffix[sequence.branch]] * size * 2
        assert [a for a, m in zip(sequence.advantages, sequence.mask, strict=True) if m] == expected
        assert not any(a for a, m in zip(sequence.advantages, sequence.mask, strict=True) if not m)
    with sp.Store(project) as store:
        labels = [head.annotations["reward"] for name, head in store.branches().items() if name != "rl"]
    assert labels == [each.reward for each in batch.rollouts]


async def test_each_way_to_choose_a_turn(project):
    commands = ["echo 1 >> tally", "rm tally", "echo 1 >> tally"]

    def say(request, _):
        return fenced(commands[request.turn % 3]), -[1, 2, 3][request.turn % 3]

    def advisor(request):
        assert "[command] rm tally" in request.messages[-1].content
        return '{"call": 2, "reply": "```bash\\necho 1 >> tally\\n```"}'

    async with sp.open(project, model=Policy(say)) as root:

        async def tree(roots=1, **how):
            return await Sampler(root, agent, roots=roots, branches=2, **how).sample(TALLY)

        assert (await tree(choose="progress")).trees[0].turn == 1
        assert (await tree(choose="entropy")).trees[0].turn == 2
        assert len({each.turn for each in (await tree(4, choose="uniform")).trees}) > 1
        plain = await tree(choose="model", model=sp.ScriptedModel(advisor))
        assert [(each.off_policy, each.reward) for each in plain.rollouts] == [(False, 1 / 3)] * 3
        taught = await tree(choose="model", model=sp.ScriptedModel(advisor), suggest=True)
        assert [(each.off_policy, each.reward) for each in taught.trees[0].branches] == [
            (True, 1),
            (False, 1 / 3),
        ]
        assert [sum(each.off_policy) for each in taught.sequences()] == [0, len(fenced(commands[0])) + 1, 0]
        with pytest.warns(UserWarning, match="no turn of the policy"):
            assert not (await tree(choose="model", model=sp.ScriptedModel(['{"call": 9}']))).trees[0].branches
        commands[1:] = ["true", "true"]
        assert (await tree(choose="progress")).trees[0].turn == 1


async def test_a_rollout_that_crashes_or_overflows_is_counted_and_left_out(project):
    def say(request, draw):
        if request.turn == 2 and (fate := draw.random()) < 0.5:
            raise sp.LimitExceeded("It no longer fits.") if fate < 0.25 else RuntimeError("A crash.")
        return fenced("echo 1 >> tally" + "; sleep 60" * (request.turn == 1))

    async with sp.open(project, model=Policy(say)) as root:
        batch = await Sampler(root, agent, roots=6, branches=2, choose=fixed(2), command_timeout=0.5).sample(
            TALLY
        )
    assert {each.error.split(":")[0] for each in batch.errors} == {"LimitExceeded", "RuntimeError"}
    assert batch.mean_reward == 1
    assert len(sequences := batch.sequences()) == len(batch.rollouts) - len(batch.errors)
    assert not any(any(each.advantages) for each in sequences)


async def test_a_server_without_token_ids_and_a_canary_are_refused(project, rootfs, tmp_path, monkeypatch):
    with ModelServer(lambda _: "Hi.") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        async with sp.open(project, model="openai:served") as root:
            with pytest.raises(sp.ModelError, match="openai:served gives no token ids"):
                await Sampler(root, agent).sample(TALLY)
            make_task(tmp_path / "task", solve="# harbor-canary GUID 0000\ntrue")
            with pytest.raises(sp.InvalidValue, match=r"canary, in .*solve\.sh"):
                await Sampler(root, agent).sample(HarborSuite(tmp_path / "task", image=rootfs).examples())
    assert len(server.requests) == 1


async def test_harbor_tasks_can_be_trained_on(project, rootfs, owners, tmp_path):
    tasks = HarborSuite(make_task(tmp_path / "task"), image=rootfs).examples()
    policy = Policy(
        lambda request, draw: "Done." if request.turn else fenced(f"echo 4{draw.choice('12')} > answer")
    )
    async with sp.open(project, model=policy) as root:
        batch = await Sampler(root, agent, roots=2, branches=2, choose=fixed(0)).sample(tasks)
    assert {(each.head.read("answer"), each.reward) for each in batch.rollouts} == {
        (b"41\n", 0),
        (b"42\n", 1),
    }


@pytest.mark.parametrize("seed", seeds(1, 20))
async def test_random_faults_change_no_reward_of_a_batch(
    project, rootfs, owners, tmp_path, monkeypatch, seed
):
    def say(request, draw):
        if request.max_output_tokens != 1 and faults.strikes("provider"):
            raise with_status(sp.ModelError("It answered 529."), 529)
        return "Done." if request.turn else fenced(f"echo 4{draw.choice('12')} > answer")

    monkeypatch.setattr("shepherd.meta.treerl.rollout._PAUSE_SECONDS", 0.01)
    faults = Faults(seed, monkeypatch)
    tasks = HarborSuite(make_task(tmp_path / "task", test=KILLABLE), image=rootfs).examples()
    async with sp.open(project, model=Policy(say)) as root:
        sampler = Sampler(root, agent, roots=2, branches=2, choose=fixed(0))

        async def rewards():
            batch = await sampler.sample(tasks)
            for tree, own in zip(batch.trees, clean.trees, strict=True):
                pairs = zip([tree.root, *tree.branches], [own.root, *own.branches], strict=False)
                assert all(one.reward == other.reward or one.error for one, other in pairs)
            if batch.errors:
                raise sp.ShepherdError("Some are counted as errors.")
            return [each.reward for each in batch.rollouts]

        clean = await sampler.sample(tasks)
        assert await faults.until_done(rewards) == [each.reward for each in clean.rollouts]
    assert faults.met


@sp.task
async def flips(instruction: str) -> list[str]:
    return [await sp.ask(str(turn)) for turn in range(4)]


@dataclass(frozen=True, kw_only=True)
class Heads(Example):
    """Four fair flips, and the reward is the share of heads. So a flip's true advantage is 1/8 or -1/8."""

    async def check(self, scratch):
        return Score(scratch.head.event.result.count("H") / 4)


async def test_tree_advantages_are_closer_to_the_true_ones_at_the_same_number_of_turns(project):
    def errors(batch):
        sequences = batch.sequences(standardize=False)
        return [
            (each.advantages[-2] - (1 if each.tokens[-2] == ord("H") else -1) / 8) ** 2 for each in sequences
        ]

    def flip(request, _):
        return random.Random(f"{request.seed}/{request.messages[-1].content}").choice("HT")

    tasks = [Heads(name=str(number), instruction="Flip.") for number in range(3)]
    async with sp.open(project, model=Policy(flip)) as root:
        tree = errors(await Sampler(root, flips, roots=8, branches=4, choose="uniform").sample(tasks))
        # Flat sampling spends the same turns on larger groups, which gives it the best baseline that it can have.
        flat = errors(await Sampler(root, flips, roots=math.ceil(len(tree) / 12), branches=0).sample(tasks))
    assert len(tree) <= len(flat) < len(tree) + 12
    assert fmean(tree) < 0.75 * fmean(flat)


@pytest.mark.parametrize("level", [1, 2, 3, 4])
async def test_generated_tasks_are_seeded_and_solved_by_their_solutions_alone(project, level):
    suite = TerminalSuite(level, 4, seed=1)
    assert (
        suite.examples()
        == TerminalSuite(level, 4, seed=1).examples()
        != TerminalSuite(level, 4, 2).examples()
    )
    assert (await evaluate(suite, "oracle", path=project)).rewards == [1] * 4
    assert (await evaluate(suite, "nop", path=project)).rewards == [0] * 4


async def test_a_generated_task_tells_each_step_once_the_one_before_is_done(project, backend):
    suite = TerminalSuite(1, 1)
    steps, told = suite.examples()[0].steps, []

    def say(request, _):
        due = [step for step in steps if request.messages[-1].content.endswith(step.instruction)]
        told.extend(due)
        return fenced(due[0].command if due and len(told) != 2 else "ls")

    async with sp.open(project, model=Policy(say)) as root:
        batch = await Sampler(root, suite.agent(), roots=1, branches=1).sample(suite.examples())
    assert told[:4] == [steps[0], steps[1], steps[1], steps[2]]
    assert [each.reward for each in batch.rollouts] == [1, 1]


def test_the_splits_of_chained_tasks_share_no_wording_and_no_order_of_steps():
    def masked(text, task):
        names = {
            word for state in task.states for each in state.items() for word in re.findall(r"\w+", str(each))
        }
        return re.sub(r"\w+(\.\w+)?", lambda word: "_" if word[0].split(".")[0] in names else word[0], text)

    splits = [TerminalSuite(4, 200, split=each).examples() for each in ("train", "dev", "test")]
    wordings = [{masked(step.instruction, t) for t in tasks for step in t.steps} for tasks in splits]
    orders = [
        {tuple(re.sub(r"\b(?<= )\w+", "", s.command) for s in t.steps) for t in tasks} for tasks in splits
    ]
    assert [len(each) for each in wordings] == [14, 14, 14] and min(map(len, orders)) > 100
    for sets in (wordings, orders):
        assert len(set.union(*sets)) == sum(map(len, sets))
    with pytest.raises(sp.InvalidValue, match="no split 'eval'"):
        TerminalSuite(4, split="eval")


@pytest.mark.parametrize("skipped", range(6))
async def test_in_a_chained_task_one_mistake_loses_the_reward_and_stops_nothing(project, skipped):
    suite = TerminalSuite(4, 1, seed=skipped)
    steps, mistakes = suite.examples()[0].steps, [skipped]

    def say(request, _):
        told = request.messages[-1].content
        if told == "Hello.":  # The sampler's probe.
            return told
        (number,) = [n for n, step in enumerate(steps) if told.endswith(step.instruction)]
        return fenced(
            "touch oops" if number in mistakes and mistakes.pop() == number else steps[number].command
        )

    async with sp.open(project, model=Policy(say)) as root:
        (tree,) = (await Sampler(root, suite.agent(), roots=1, branches=1).sample(suite.examples())).trees
    assert (tree.root.reward, tree.turn, tree.branches[0].reward) == (0, skipped, 1)
    assert len(tree.root.turns) == len(tree.branches[0].turns) == 6


async def test_an_outage_of_the_policy_is_waited_out_and_never_thins_a_batch(project, monkeypatch):
    def flaky(request, draw):
        if request.turn == 1 and (down := failures.pop() if failures else None):
            raise down
        return coin(request, draw)

    async def rewards(policy):
        async with sp.open(project, model=Policy(policy)) as root:
            return [
                each.reward
                for each in (await Sampler(root, agent, roots=4, branches=0).sample(TALLY)).rollouts
            ]

    monkeypatch.setattr("shepherd.meta.treerl.rollout._PAUSE_SECONDS", 0.01)
    failures = [with_status(sp.ModelError("It answered 502."), 502), ConnectionResetError()] * 4
    assert await rewards(flaky) == await rewards(coin) and not failures
    monkeypatch.setattr("shepherd.meta.treerl.rollout._OUTAGE_SECONDS", 0.1)
    failures = [ConnectionRefusedError("Refused.")] * 10_000
    with pytest.raises(sp.ModelError, match=r"stayed down for 0\.1 s\. Refused"):
        await rewards(flaky)
