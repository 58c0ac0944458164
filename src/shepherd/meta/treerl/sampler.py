"""Sampling trees: G roots for each task, then K branches forked from each just before a chosen turn."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from random import Random

import shepherd as sp
from shepherd.meta.cases import Case, Score, described, for_branch
from shepherd.meta.concurrency import all_of
from shepherd.meta.mishaps import NOT_ITS_FAULT
from shepherd.meta.scratch import scratch_fork
from shepherd.meta.treerl.batch import Batch, Tree
from shepherd.meta.treerl.choosers import CHOOSERS, Choice, Chooser, Root
from shepherd.meta.treerl.credit import Credit
from shepherd.meta.treerl.rollout import TOKEN_IDS, Rollout, roll
from shepherd.meta.validation import check_count


@sp.task
async def probe() -> str:
    return await sp.ask("Hello.", max_output_tokens=1)


async def _verify(scope: sp.Scope, case: Case) -> Score:
    return await case.verify(scope)


def refuse_canaries(cases: Iterable[Case]) -> None:
    for case in cases:
        if place := getattr(case, "canary", None):
            raise sp.InvalidValue(
                f"{case.name} carries a benchmark's canary, in {place}: its authors ask that nothing be trained on "
                "it.",
                hint="Use it for testing only.",
            )


@dataclass
class Sampler:
    """The policy is the scope's model. With `branches=0` this is flat GRPO.

    `model` is that of the meta-agent, for the chooser "model". With `suggest`, its action starts one of the branches.
    With `keep`, each rollout stays as a branch, labelled with its reward and advantages.
    """

    scope: sp.Scope
    agent: sp.Task
    _: KW_ONLY
    roots: int = 8
    branches: int = 4
    choose: Chooser | str = "progress"
    model: str | sp.Model | None = None
    suggest: bool = False
    executor: sp.Executor = field(default_factory=lambda: sp.Executor(32))
    command_timeout: float = 60
    keep: bool = False
    credit: Credit = field(default_factory=Credit)
    _probed: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        check_count("roots", self.roots)
        check_count("branches", self.branches, least=0)
        if not isinstance(self.command_timeout, int | float) or not self.command_timeout > 0:
            raise sp.InvalidValue(
                f"command_timeout cannot be {self.command_timeout!r}.", hint="Give seconds above 0."
            )
        if not callable(self.choose) and self.choose not in CHOOSERS:
            raise sp.InvalidValue(
                f"There is no chooser {self.choose!r}.",
                hint=f"Give one of {', '.join(CHOOSERS)}, or an async function.",
            )
        if self.choose == "model" and self.model is None:
            raise sp.InvalidValue(
                "The chooser 'model' needs a meta-agent's model.", hint="Name one, or choose another way."
            )
        if self.suggest and self.choose in ("entropy", "uniform", "progress"):
            raise sp.InvalidValue(
                f"The chooser {self.choose!r} suggests no actions.",
                hint="Use 'model', or do not ask for them.",
            )

    async def sample(self, cases: Sequence[Case], *, seed: int = 0, policy: str | None = None) -> Batch:
        """Sample trees for each case. Give each call a seed of its own. `policy` takes the place of the scope's model.

        A rollout that crashes or overflows is kept in the batch's `errors`, with no reward.
        """
        refuse_canaries(cases)
        agent = self._agent_on(policy)
        if not self._probed:
            await self._check_policy(agent)
        return await self._grow(cases, agent, self.roots, self.branches, seed)

    async def evaluate(
        self,
        cases: Sequence[Case],
        *,
        attempts: int = 1,
        temperature: float = 0,
        seed: int = 0,
        policy: str | None = None,
    ) -> Batch:
        """Sample roots alone, for held-out tasks. Unlike training tasks, these may carry a benchmark's canary."""
        agent = self._agent_on(policy).options(temperature=temperature)
        return await self._grow(cases, agent, attempts, 0, seed)

    def _agent_on(self, policy: str | None) -> sp.Task:
        return self.agent if policy is None else self.agent.options(model=policy)

    async def _check_policy(self, agent: sp.Task) -> None:
        async with scratch_fork(self.scope) as scratch:
            await scratch.run(probe.options(model=agent.settings.get("model")))
            info = scratch.log()[-2].info
        if not info.get(TOKEN_IDS) or len(info.get("logprobs", ())) != len(info[TOKEN_IDS]):
            raise sp.ModelError(
                f"{info.get('model')} gives no token ids with logprobs, and training on text that is encoded again "
                "goes wrong.",
                hint="Use hf:NAME, or for a server vllm:NAME, sglang:NAME, llamacpp:NAME or tinker:NAME.",
            )
        self._probed = True

    async def _grow(
        self, cases: Sequence[Case], agent: sp.Task, roots: int, branches: int, seed: int
    ) -> Batch:
        if not cases:
            raise sp.InvalidValue("There are no tasks to sample.", hint="Give at least one.")
        places = asyncio.Semaphore(self.executor.jobs)  # So that only so many tasks are set up at a time.

        async def trees(number: int, case: Case) -> list[Tree]:
            async with places, case.prepared(self.scope) as (stored, ready):
                randoms = (Random(f"{seed}/{number}/{root}") for root in range(roots))
                return await all_of(self._tree(stored, ready, agent, branches, random) for random in randoms)

        grown = await all_of(map(trees, range(len(cases)), cases))
        batch = Batch([tree for own in grown for tree in own], self.credit)
        if batch.mean_reward is None:
            raise sp.ShepherdError(
                f"No rollout could be scored. The first failed with {batch.errors[0].error}"
            )
        if self.keep:
            await self._keep(batch, seed)
        return batch

    async def _tree(self, case: Case, ready: sp.Scope, agent: sp.Task, branches: int, random: Random) -> Tree:
        async with AsyncExitStack() as exits:

            async def rollout(
                at: sp.Commit | None, first: int | None, forced: str | None
            ) -> tuple[sp.Scope, Rollout]:
                seeded = agent.options(seed=random.getrandbits(31))
                scope = await ready.fork(at)
                exits.push_async_callback(scope.discard)
                return scope, await self.executor.run(
                    scope, roll, case, seeded, first, forced, self.command_timeout
                )

            scope, root = await rollout(None, None, None)
            if not branches or root.reward is None or not root.turns:
                return Tree(case.name, root)
            view = Root(
                root, scope.log(), partial(self._score, case, ready), self._ask, random, scope.turns()
            )
            if (choice := await self._choice(view)) is None:
                return Tree(case.name, root)
            at = view.before(choice.turn)
            forced = [choice.action if self.suggest else None, *[None] * (branches - 1)]
            grown = await all_of(rollout(at, choice.turn, action) for action in forced)
            return Tree(case.name, root, choice.turn, [branch for _, branch in grown])

    async def _choice(self, root: Root) -> Choice | None:
        try:
            choice = await (CHOOSERS[self.choose] if isinstance(self.choose, str) else self.choose)(root)
        except (*NOT_ITS_FAULT, sp.ModelError):
            raise
        except sp.ShepherdError as error:  # An invalid answer, or a state midway that cannot be verified.
            warnings.warn(f"No turn was chosen, so a root has no branches. {described(error)}", stacklevel=1)
            return None
        if choice is not None and not (
            isinstance(choice, Choice) and choice.turn in range(len(root.rollout.turns))
        ):
            raise sp.InvalidValue(
                f"The chooser gave {choice!r:.80}.",
                hint=f"Return a Choice of a turn below {len(root.rollout.turns)}, or None.",
            )
        return choice

    async def _score(self, case: Case, ready: sp.Scope, at: sp.Commit) -> Score:
        async with scratch_fork(ready, at) as scratch:
            return await self.executor.run(scratch, _verify, case)

    async def _ask(self, task: sp.Task) -> object:
        async with scratch_fork(self.scope, model=self.model) as scratch:
            return await scratch.run(task)

    async def _keep(self, batch: Batch, seed: int) -> None:
        for tree, (root, branch), rollout, prefix, suffix in batch.credit():
            task = for_branch(tree.task)
            kept = await self.scope.fork(
                rollout.head, name=f"{self.scope.name}/{seed}/{task}/{root}.{branch}-*"
            )
            kept.annotate(
                reward=rollout.reward, advantage={"turn": tree.turn, "prefix": prefix, "suffix": suffix}
            )
            await kept.close()
