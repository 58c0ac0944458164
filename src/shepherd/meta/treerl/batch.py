"""Trees of rollouts, and the token sequences that a trainer makes of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from shepherd.meta.treerl.credit import Credit
from shepherd.meta.treerl.rollout import Rollout


@dataclass(frozen=True)
class Tree:
    """A root, and the branches that were forked just before its turn number `turn`, counted from 0."""

    task: str
    root: Rollout
    turn: int | None = None
    branches: list[Rollout] = field(default_factory=list)


@dataclass
class Sequence:
    """The lists have an item for each token. `mask` is 1 where this sequence trains; elsewhere the numbers are 0."""

    task: str
    root: int
    branch: int
    """0 for the root itself."""
    commit: str
    reward: float
    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    off_policy: list[int] = field(default_factory=list)

    def _add(
        self, tokens: list[int], logprobs: list[float] | None, advantage: float, off_policy: bool
    ) -> None:
        count, trains = len(tokens), logprobs is not None
        self.tokens += tokens
        self.mask += [int(trains)] * count
        self.logprobs += logprobs or [0.0] * count
        self.advantages += [advantage if trains else 0.0] * count
        self.off_policy += [int(trains and off_policy)] * count


def _sequences(
    tree: Tree, place: tuple[int, int], rollout: Rollout, prefix: float, suffix: float | None
) -> Iterator[Sequence]:
    """A rollout's sequences. There is one, unless a prompt does not extend the tokens before it."""
    sequence = None
    for number, turn in list(enumerate(rollout.turns))[rollout.first :]:
        if sequence and turn.prompt[: len(sequence.tokens)] != sequence.tokens:
            yield sequence
            sequence = None
        sequence = sequence or Sequence(tree.task, *place, rollout.head.id, rollout.reward or 0.0)
        advantage = prefix if suffix is None or number < (tree.turn or 0) else suffix
        sequence._add(turn.prompt[len(sequence.tokens) :], None, 0, False)
        sequence._add(turn.sampled, turn.logprobs, advantage, turn.off_policy)
    if sequence:
        yield sequence


@dataclass(frozen=True)
class Batch:
    trees: list[Tree]
    credited_by: Credit = field(default_factory=Credit)

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for tree in self.trees for rollout in (tree.root, *tree.branches)]

    @property
    def errors(self) -> list[Rollout]:
        """The rollouts that crashed or overflowed, and are left out."""
        return [rollout for rollout in self.rollouts if rollout.reward is None]

    @property
    def generated(self) -> int:
        return sum(rollout.generated for rollout in self.rollouts)

    @property
    def mean_reward(self) -> float | None:
        """The mean reward of the roots alone, which are the policy's fair sample."""
        rewards = [tree.root.reward for tree in self.trees if tree.root.reward is not None]
        return fmean(rewards) if rewards else None

    def credit(
        self, *, standardize: bool = True
    ) -> Iterator[tuple[Tree, tuple[int, int], Rollout, float, float | None]]:
        """Each scored rollout with its root's and its own number, and its advantages before and after the fork.

        A root with no scored branch has the first of those throughout, as in flat GRPO.
        """
        for task in dict.fromkeys(tree.task for tree in self.trees):
            trees = [tree for tree in self.trees if tree.task == task and tree.root.reward is not None]
            groups = [
                [each for each in (tree.root, *tree.branches) if each.reward is not None] for tree in trees
            ]
            rewards = [[each.reward or 0.0 for each in group] for group in groups]
            given = self.credited_by.advantages(rewards, standardize=standardize)
            for root, (tree, group, own) in enumerate(zip(trees, groups, given, strict=True)):
                for branch, (rollout, suffix) in enumerate(zip(group, own.suffix, strict=True)):
                    yield tree, (root, branch), rollout, own.prefix, suffix if len(group) > 1 else None

    def sequences(self, *, standardize: bool = True) -> list[Sequence]:
        """A shared prefix is trained on in its root's sequence alone. Prompts and observations never are."""
        return [each for credit in self.credit(standardize=standardize) for each in _sequences(*credit)]
