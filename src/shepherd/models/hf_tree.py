"""Many sequences as one tree of tokens, so that a prefix which they share is computed and stored once.

A forward pass takes any set of the tree's tokens as one row, each at its own position, with a mask that lets it see
its ancestors alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer

ROOT = -1
GROUPED = "grouped_sdpa"


def _grouped(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    """Grouped-query attention that stacks the query heads which share a key head.

    Given a mask, transformers would instead copy each key head for every query head.
    """
    plain = AttentionInterface()["sdpa"]
    batch, heads, rows, _ = query.shape
    groups = key.shape[1]
    if (
        mask is None
        or mask.shape[1:3] != (1, rows)
        or groups == heads
        or options.get("position_bias") is not None
    ):
        return plain(module, query, key, value, mask, **options)
    query, mask = query.reshape(batch, groups, -1, query.shape[-1]), mask.repeat(1, 1, heads // groups, 1)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, options.get("dropout", 0.0), scale=options.get("scaling")
    )
    return output.reshape(batch, heads, rows, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(GROUPED, _grouped)
AttentionMaskInterface.register(GROUPED, AttentionMaskInterface()["sdpa"])


def reads_trees(model: Any) -> bool:
    """Whether the model can read a tree. Sliding-window and recurrent layers cannot, and nor can ALiBi."""
    config = model.config.get_text_config()
    positioned = getattr(config, "rope_parameters", None) or config.model_type == "gpt2"
    return (
        bool(positioned)
        and config._attn_implementation in (GROUPED, "sdpa", "eager")
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
    )


class Pass:
    """The tokens of one forward pass. A node is a number that stands for a token after a certain prefix."""

    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        """The row of each node in the pass."""
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._paths: list[tuple[list[int], list[int]]] = []

    def add(self, path: list[int], token: int) -> None:
        """Read the last node of this path. The list may grow later."""
        if not self._paths or self._paths[-1][0] is not path:
            self._paths.append((path, []))
        row = len(self.rows)
        self._paths[-1][1].append(row)
        self.rows[path[-1]] = row
        self._tokens.append(token)
        self._positions.append(len(path) - 1)

    def inputs(self, model: Any) -> tuple[dict[str, Any], Any]:
        """The model's arguments, and the nodes that the mask's columns stand for, in ascending order."""
        paths, positions = [np.array(path) for path, _ in self._paths], np.array(self._positions)
        visible = np.unique(np.concatenate(paths))
        allowed = np.zeros((len(self.rows), len(visible)), bool)
        for path, (_, rows) in zip(paths, self._paths, strict=True):
            allowed[np.ix_(rows, visible.searchsorted(path))] = np.arange(len(path)) <= positions[rows, None]
        mask = torch.zeros(allowed.shape, dtype=model.dtype, device=model.device)
        mask.masked_fill_(torch.from_numpy(~allowed).to(model.device), torch.finfo(model.dtype).min)
        ids, places = (torch.tensor([each], device=model.device) for each in (self._tokens, self._positions))
        arguments = {"input_ids": ids, "position_ids": places, "attention_mask": mask[None, None]}
        return arguments, torch.from_numpy(visible).to(model.device)


class NodeCache(DynamicCache):  # type: ignore[misc]
    """The keys and values of every node. A pass writes those of `new`, and attends to those of `visible`."""

    def __init__(self) -> None:
        super().__init__()
        self.new: Any = None
        self.visible: Any = None
        self.capacity = 0
        self._stored: dict[tuple[int, int], Any] = {}

    @property
    def node_bytes(self) -> int:
        return sum(tensor[..., 0, :].nbytes for tensor in self._stored.values())

    def _exchange(self, place: tuple[int, int], states: Any) -> Any:
        stored = self._stored.get(place, states[..., :0, :])
        if (lacking := self.capacity - stored.shape[-2]) > 0:
            room = states.new_empty(
                (*states.shape[:-2], max(lacking, stored.shape[-2] // 2), states.shape[-1])
            )
            self._stored[place] = stored = torch.cat([stored, room], -2)
        stored.index_copy_(-2, self.new.to(stored.device), states.to(stored.dtype))
        return stored.index_select(-2, self.visible.to(stored.device))

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self._exchange((layer, 0), keys), self._exchange((layer, 1), values)


class Tree:
    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}
        """Each node, by its parent and its token."""
        self.size = 0
        """One more than the highest number that a node has had."""
        self._free: list[int] = []

    def find(self, path: Sequence[int], token: int) -> int | None:
        return self.nodes.get((path[-1] if path else ROOT, token))

    def grow(self, path: Sequence[int], token: int) -> int:
        node = self._free.pop() if self._free else self.size
        self.size = max(self.size, node + 1)
        self.nodes[path[-1] if path else ROOT, token] = node
        return node

    def prune(self, keep: set[int]) -> None:
        self._free += (node for node in self.nodes.values() if node not in keep)
        self.nodes = {key: node for key, node in self.nodes.items() if node in keep}
