"""Sampling from a transformers model, with the keys and values of earlier sequences kept for later ones."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.cache_utils import DynamicLayer

CACHE_BYTES = 2 << 30
"""Beyond this the least recently used sequences are dropped, but never the latest."""
_CHUNK = 256
"""Prompt tokens read in one pass. It bounds memory, and how long a cancelled call runs on."""


class _Sequence(NamedTuple):
    tokens: list[int]
    layers: list[tuple[Any, Any]]

    @property
    def size(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)

    def shares(self, tokens: list[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((n for n, (one, two) in pairs if one != two), min(len(self.tokens), len(tokens)))


class Sampler:
    """Serves one sequence at a time: `seek`, then `sample`."""

    def __init__(self, name: str) -> None:
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        self._model.to(device).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        config = self._model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        endings = self._model.generation_config.eos_token_id
        self.endings = {*(endings if isinstance(endings, list) else [endings]), self.tokenizer.eos_token_id}
        self._kept: list[_Sequence] = []
        self._cache: Any = None
        self._read: list[int] = []

    def seek(self, prompt: list[int]) -> int:
        """Start from the kept sequence that shares most with the prompt. Gives the number of tokens saved."""
        self._cache, self._read = None, []
        wanted = prompt[:-1]  # The last token has to be read, to get the logits that follow it.
        shares = [kept.shares(wanted) for kept in self._kept]
        if not (length := max(shares, default=0)):
            return 0
        self._kept.append(best := self._kept.pop(shares.index(length)))
        self._cache, self._read = DynamicCache(), prompt[:length]
        for number, (keys, values) in enumerate(best.layers):
            self._cache.update(keys[..., :length, :], values[..., :length, :], number)
        return length

    def sample(
        self,
        prompt: list[int],
        limit: int,
        temperature: float | None,
        seed: int | None,
        stop: threading.Event,
    ) -> Iterator[tuple[int, float]]:
        """Each token with its log probability in the distribution that it was drawn from, which is not cut."""
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
        unread = prompt[len(self._read) :]
        while limit and not stop.is_set():
            logits = self._forward(unread[:_CHUNK])
            if unread := unread[_CHUNK:]:
                continue
            logprobs = torch.log_softmax(logits / (temperature or 1.0), -1)
            greedy = temperature == 0
            token = int(
                logits.argmax() if greedy else torch.multinomial(logprobs.exp(), 1, generator=generator)
            )
            yield token, float(logprobs[token])
            unread, limit = [token], 0 if token in self.endings else limit - 1
        self._keep()

    def _forward(self, tokens: list[int]) -> Any:
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self._model.device)
            output = self._model(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        self._read += tokens
        return output.logits[0, -1].float().cpu()

    def _keep(self) -> None:
        # Sliding-window and recurrent layers forget their past, so they cannot be cut back to a prefix.
        if self._cache is None or any(type(layer) is not DynamicLayer for layer in self._cache.layers):
            return
        latest = _Sequence(self._read, [(layer.keys, layer.values) for layer in self._cache.layers])
        self._kept = [*(kept for kept in self._kept if kept.shares(latest.tokens) < len(kept.tokens)), latest]
        excess = sum(kept.size for kept in self._kept) - CACHE_BYTES
        while excess > 0 and len(self._kept) > 1:
            excess -= self._kept.pop(0).size
