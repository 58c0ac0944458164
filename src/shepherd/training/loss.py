"""The clipped GRPO loss and its gradients: sequence by sequence, or with each shared prefix computed once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import torch
from transformers import DynamicCache

from shepherd.meta.treerl import Sequence
from shepherd.models.hf_tree import Pass, Tree, reads_trees

PACK = {"cpu": 512, "cuda": 4096}
"""The tokens of one pass, where the tree can be divided. Larger passes waste attention on what the mask hides."""
Layers = list[tuple[Any, Any]]


@dataclass(frozen=True)
class _Item:
    sequence: Sequence
    read: list[int]
    """The tokens that the model has to read: all before the last one that has an advantage."""


class _AncestorCache(DynamicCache):  # type: ignore[misc]
    """A cache that appends a pass's keys and values to its ancestors', and keeps the pass's own in `own`."""

    def __init__(self, ancestors: list[Layers]) -> None:
        super().__init__()
        self._ancestors = ancestors
        self.own: Layers = []

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        parts = [*(each[len(self.own)] for each in self._ancestors), (keys, values)]
        self.own.append((keys, values))
        return torch.cat([part[0] for part in parts], -2), torch.cat([part[1] for part in parts], -2)


def _common_prefix_length(one: _Item, other: _Item) -> int:
    pairs = enumerate(zip(one.read, other.read, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one.read), len(other.read)))


@dataclass
class _Loss:
    model: Any
    clip: float
    temperature: float
    count: int
    total: float = 0

    def of(self, targets: list[tuple[int, Sequence, int]], **arguments: Any) -> Any:
        """The loss of one forward pass. A target is a row of the pass, a sequence, and the token that it predicts."""
        device = self.model.device
        rows = torch.tensor([row for row, _, _ in targets] or [0], device=device)
        distinct, places = rows.unique(return_inverse=True)
        logits = self.model(**arguments, logits_to_keep=distinct).logits[0].float() / self.temperature
        if not targets:
            return logits.sum() * 0
        tokens, old, advantages, off_policy = (
            torch.tensor([getattr(sequence, name)[at] for _, sequence, at in targets], device=device)
            for name in ("tokens", "logprobs", "advantages", "off_policy")
        )
        new = logits[places, tokens] - logits.logsumexp(-1)[places]
        ratio = (new - torch.where(off_policy > 0, new.detach(), old)).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        loss = -torch.minimum(ratio * advantages, clipped * advantages).sum() / self.count
        self.total += loss.item()
        return loss

    def alone(self, item: _Item) -> None:
        targets = [(at - 1, item.sequence, at) for at, value in enumerate(item.sequence.advantages) if value]
        self.of(
            targets, input_ids=torch.tensor([item.read], device=self.model.device), use_cache=False
        ).backward()

    def _pass(
        self, items: list[_Item], start: int, end: int | None, ancestors: list[Layers]
    ) -> tuple[Any, Layers]:
        """Read the items from `start` to `end`. They agree before that, where `ancestors` has been read."""
        tree, work, targets = Tree(), Pass(), []
        tree.size = start
        for item in items:
            path = list(range(start))
            for at, token in enumerate(item.read[start:end], start + 1):
                known = tree.find(path, token)
                path.append(tree.grow(path, token) if known is None else known)
                if known is None:
                    work.add(path, token)
                if item.sequence.advantages[at]:
                    targets.append((work.rows[path[-1]], item.sequence, at))
        cache = _AncestorCache(ancestors)
        return self.of(targets, **work.inputs(self.model)[0], cache=cache, use_cache=True), cache.own

    def together(self, items: list[_Item], start: int, ancestors: list[Layers]) -> None:
        """Backpropagate sorted items as a tree. Small subtrees share a pass, and a large one is divided."""
        pack: list[_Item] = []
        most = PACK.get(self.model.device.type, 512)
        room = most
        for _, members in groupby(items, lambda item: item.read[start]):
            group = list(members)
            size = (
                len(group[0].read)
                - start
                + sum(len(b.read) - _common_prefix_length(a, b) for a, b in pairwise(group))
            )
            if size > most:
                self._divided(group, start, ancestors)
                continue
            if size > room:
                self._pass(pack, start, None, ancestors)[0].backward()
                pack, room = [], most
            pack += group
            room -= size
        if pack:
            self._pass(pack, start, None, ancestors)[0].backward()

    def _divided(self, group: list[_Item], start: int, ancestors: list[Layers]) -> None:
        """Read a group's common prefix once, and then its subtrees.

        Their gradients gather in detached copies of the prefix's keys and values, and go through the prefix once.
        """
        end = _common_prefix_length(group[0], group[-1])
        loss, own = self._pass(group, start, end, ancestors)
        copies = [(keys.detach().requires_grad_(), values.detach().requires_grad_()) for keys, values in own]
        self.together([item for item in group if len(item.read) > end], end, [*ancestors, copies])
        pairs = zip(
            (t for layer in own for t in layer), (t.grad for layer in copies for t in layer), strict=True
        )
        flowing = [(tensor, grad) for tensor, grad in pairs if tensor.requires_grad and grad is not None]
        torch.autograd.backward(
            [loss, *(each[0] for each in flowing)], [None, *(each[1] for each in flowing)]
        )


def backward(
    model: Any,
    sequences: Iterable[Sequence],
    *,
    clip: float = 0.2,
    temperature: float = 1.0,
    share: bool = True,
) -> float:
    """Add the gradients of the loss, a mean over all the tokens that are trained on, to the model's. Gives the loss.

    An off-policy token has no probability to be compared with, so its ratio is 1.
    """
    listed = list(sequences)
    loss, items = _Loss(model, clip, temperature, sum(sum(each.mask) for each in listed)), []
    for sequence in listed:
        if last := max((at for at, value in enumerate(sequence.advantages) if value), default=0):
            items.append(_Item(sequence, sequence.tokens[:last]))
    if share and reads_trees(model):
        loss.together(sorted(items, key=lambda item: item.read), 0, [])
    else:
        for item in items:
            loss.alone(item)
    return loss.total
