"""Sampling from a transformers model: all waiting sequences at once, and with the prefixes of earlier ones kept."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shepherd.models.hf_calls import Sampling
from shepherd.models.hf_tree import GROUPED, NodeCache, Pass, Tree, reads_trees

CACHE_BYTES = 2 << 30
"""Beyond this size of the key-value cache, the least recently used sequences are dropped, but never the latest."""
_CHUNK = {"cpu": 256, "cuda": 4096}
"""Prompt tokens read in one pass. It bounds memory, and how long a cancelled call runs on."""


def load(name: str, device: str | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.float32 if device == "cpu" else "auto"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    if model.config._attn_implementation == "sdpa" and reads_trees(model):
        model.set_attn_implementation(GROUPED)
    if device == "cpu":
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                # Weights that are stored by columns multiply a few rows up to twice as fast.
                module.weight.data = module.weight.data.T.contiguous().T
    return model.to(device).eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)


class _TreeReader:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._chunk = _CHUNK.get(model.device.type, 256)
        self._tree, self._cache = Tree(), NodeCache()
        self._kept: list[list[int]] = []

    def _schedule(self, sequence: Sampling, work: Pass) -> None:
        path, tokens = sequence.path, sequence.tokens
        while len(path) < len(tokens):
            token, is_last = tokens[len(path)], len(path) == len(tokens) - 1
            node = self._tree.find(path, token)
            if node is not None and (node in work.rows or not is_last):  # The last is read for its logits.
                path.append(node)
                if not is_last:
                    sequence.cached += 1
            elif len(work.rows) < self._chunk or is_last:
                path.append(self._tree.grow(path, token) if node is None else node)
                work.add(path, token)
            else:
                return

    def read(self, active: Sequence[Sampling]) -> tuple[list[Sampling], Any]:
        """Run one forward pass. Returns the sequences that have been read to their end, and their logits."""
        work = Pass()
        for sequence in active:
            self._schedule(sequence, work)
        ready = [each for each in active if len(each.path) == len(each.tokens)]
        arguments, self._cache.visible = work.inputs(self._model)
        self._cache.new = torch.tensor(list(work.rows), device=self._model.device)
        self._cache.capacity = self._tree.size
        rows = torch.tensor([work.rows[each.path[-1]] for each in ready] or [0], device=self._model.device)
        output = self._model(**arguments, cache=self._cache, use_cache=True, logits_to_keep=rows)
        return ready, output.logits[0]

    def release(self, sequence: Sampling, active: Sequence[Sampling]) -> None:
        self._kept.append(sequence.path)
        most = CACHE_BYTES // max(self._cache.node_bytes, 1)
        if len(self._tree.nodes) <= most:
            del self._kept[: -max(len(self._tree.nodes), 1)]
            return
        keep = {node for each in active for node in each.path}
        kept: list[list[int]] = []
        while self._kept and (not kept or len(keep) + len(self._kept[-1]) <= most * 3 // 4):
            kept.append(self._kept.pop())
            keep.update(kept[-1])
        self._kept = kept[::-1]
        self._tree.prune(keep)


class _PlainReader:
    """For a model that cannot read a tree: one sequence at a time, from its start."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None

    def read(self, active: Sequence[Sampling]) -> tuple[list[Sampling], Any]:
        first = active[0]
        tokens = first.tokens[len(first.path) :][: _CHUNK["cpu"]]
        ids = torch.tensor([tokens], device=self._model.device)
        cache = self._cache if first.path else None
        output = self._model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        first.path += tokens
        ready = [first] if len(first.path) == len(first.tokens) else []
        return ready, output.logits[0]

    def release(self, sequence: Sampling, active: Sequence[Sampling]) -> None:
        pass


class Sampler:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        config = model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        endings = model.generation_config.eos_token_id
        self.endings = {*(endings if isinstance(endings, list) else [endings]), tokenizer.eos_token_id}
        self.forget()

    def forget(self) -> None:
        self.reader = (_TreeReader if reads_trees(self._model) else _PlainReader)(self._model)

    def step(self, active: Sequence[Sampling]) -> list[Sampling]:
        """One forward pass. Returns the sequences that it added a token to.

        A token's log probability comes from the distribution that it was drawn from, with no top-k or top-p.
        """
        with torch.inference_mode():
            ready, logits = self.reader.read(active)
            if not ready:
                return []
            settings = [
                (each.temperature or 1.0, each.random.random(), each.temperature == 0) for each in ready
            ]
            temperatures, draws, greedy = torch.tensor(settings, device=logits.device).T[..., None]
            logprobs = torch.log_softmax(logits.float() / temperatures, -1)
            sums = logprobs.exp().cumsum(-1)
            drawn = torch.searchsorted(sums, draws * sums[:, -1:]).clamp(max=sums.shape[-1] - 1)
            tokens = torch.where(greedy > 0, logprobs.argmax(-1, keepdim=True), drawn)
            chosen = zip(
                ready, tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist(), strict=True
            )
        for sequence, token, logprob in chosen:
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
        return ready
