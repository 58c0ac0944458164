"""Tree-GRPO: rollouts that fork at chosen turns, and the per-token advantages that follow from them."""

from shepherd.meta.treerl.batch import Batch, Sequence, Tree
from shepherd.meta.treerl.choosers import Choice, Root
from shepherd.meta.treerl.credit import Advantage, advantages
from shepherd.meta.treerl.rollout import Rollout, Turn
from shepherd.meta.treerl.sampler import Sampler

__all__ = [
    "Advantage",
    "Batch",
    "Choice",
    "Rollout",
    "Root",
    "Sampler",
    "Sequence",
    "Tree",
    "Turn",
    "advantages",
]
