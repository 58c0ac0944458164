"""Tree-GRPO: rollouts that fork at chosen turns, and the per-token advantages that follow from them."""

from shepherd.meta.treerl.batch import Batch, Sequence, Tree
from shepherd.meta.treerl.choosers import Choice, Root
from shepherd.meta.treerl.credit import Credit, advantages
from shepherd.meta.treerl.rollout import Rollout
from shepherd.meta.treerl.sampler import Sampler

__all__ = [
    "Batch",
    "Choice",
    "Credit",
    "Rollout",
    "Root",
    "Sampler",
    "Sequence",
    "Tree",
    "advantages",
]
