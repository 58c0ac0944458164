"""`vllm:NAME`, `sglang:NAME` and `llamacpp:NAME`: servers that are sent token ids, and give ids and logprobs back.

NAME is the model's hub name or folder, from which the tokenizer and chat template come. NAME:ADAPTER also names a
LoRA adapter that the server has. Sampling is from the whole distribution, whatever the server's defaults.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from shepherd.errors import ContextFull
from shepherd.models.dialects.chat import check_finish_reason
from shepherd.models.hf import MAX_OUTPUT_TOKENS
from shepherd.models.hf_prompts import as_text, served_prompter, turn_seed
from shepherd.models.hosted import Hosted, MoreFields
from shepherd.models.protocol import Reply, Request
from shepherd.models.providers import Profile
from shepherd.models.streams import StreamCut, is_error
from shepherd.models.wire import Json, merged
from shepherd.trace import codec

_CONTEXT = re.compile(r"context length (?:of |is |is only |\()?(\d+) tokens")


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cut: bool
    cached: int | None


class TokenServer(Hosted):
    has_dialect = False
    route: ClassVar[str]

    def __init__(self, name: str, profile: Profile) -> None:
        super().__init__(name, profile)
        self.adapter = ""
        if ":" in self.model and not os.path.exists(self.model):
            self.model, _, self.adapter = self.model.rpartition(":")
        self._context = sys.maxsize
        """The tokens of prompt and reply that the server takes, once it has said."""
        self._prompter = served_prompter(self.name, self.model)

    @abstractmethod
    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json: ...

    @abstractmethod
    def sampled(self, response: Json) -> Sampled: ...

    async def complete(self, request: Request, more: MoreFields = lambda dialect: {}) -> Reply:
        request = as_text(request, self._notices)
        if request.forced is not None:
            return self._prompter.forced(request)
        known = self._context
        try:
            return await super().complete(request)
        except ContextFull as error:  # The prompt may fit with a shorter limit on the reply.
            prompt, stated = self._prompter.encode(request), _CONTEXT.search(error.cause)
            if not stated or not len(prompt.earlier + prompt.new) + 1 < int(stated[1]) < known:
                raise
            self._context = int(stated[1])
            return await super().complete(request)

    def body(self, request: Request, profile: Profile, more: MoreFields) -> Json:
        prompt, limit = self._prompter.encode(request), request.max_output_tokens or MAX_OUTPUT_TOKENS
        tokens, temperature = prompt.earlier + prompt.new, request.temperature
        limit = max(min(limit, self._context - len(tokens) - 1), 1)
        seed = turn_seed(request, tokens)
        fields = self.request_body(tokens, limit, 1.0 if temperature is None else temperature, seed)
        return merged(merged({}, fields), request.extra)

    async def exchange(
        self, request: Request, profile: Profile, body: Json, begun: Callable[[], None]
    ) -> Reply:
        url = str(self.client.base_url).rstrip("/").removesuffix("/v1") + self.route
        response = codec.decode(await self.client.post(url, body=body, cast_to=bytes))
        if is_error(response):
            raise StreamCut(response)
        try:
            tokens, logprobs, cut, cached = self.sampled(response)
        except (LookupError, TypeError):
            tokens = []
        if tokens and not all(isinstance(each, int | float) and each <= 0.001 for each in logprobs):
            raise StreamCut("a token has no probability, as after a NaN in the model")
        if not tokens or len(tokens) != len(logprobs):
            raise self.error(
                "gave no token ids with logprobs", f"Check that it is a recent {self.provider} server"
            )
        prompt, ended = self._prompter.encode(request), not cut and self._prompter.is_special(tokens[-1])
        reply = self._prompter.recorded(request, prompt, tokens, logprobs, ended, cached or 0)
        return dataclasses.replace(reply, stop="length" if cut else "")


class VLLM(TokenServer):
    route = "/v1/completions"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        uncut = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
        uncut |= {"presence_penalty": 0, "frequency_penalty": 0}
        settings = {"max_tokens": limit, "temperature": temperature, "seed": seed, **uncut}
        return {
            "model": self.adapter or self.model,
            "prompt": tokens,
            "logprobs": 0,
            "return_token_ids": True,
            **settings,
        }

    def sampled(self, response: Json) -> Sampled:
        choice = response["choices"][0]
        check_finish_reason(choice["finish_reason"])
        details = (response.get("usage") or {}).get("prompt_tokens_details") or {}
        cut = choice["finish_reason"] == "length"
        return Sampled(
            choice["token_ids"], choice["logprobs"]["token_logprobs"], cut, details.get("cached_tokens")
        )


class SGLang(TokenServer):
    route = "/generate"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        settings = {"max_new_tokens": limit, "temperature": temperature, "top_p": 1, "top_k": -1}
        return {
            "input_ids": tokens,
            "return_logprob": True,
            "sampling_params": settings,
            "lora_path": self.adapter or None,
        }

    def sampled(self, response: Json) -> Sampled:
        about = response["meta_info"]
        reason = about["finish_reason"]["type"]
        if reason == "abort" or "NaN" in str(about["finish_reason"].get("matched")):
            raise StreamCut(about["finish_reason"])
        items = about["output_token_logprobs"]
        return Sampled(
            [i[1] for i in items], [i[0] for i in items], reason == "length", about.get("cached_tokens")
        )


class LlamaCpp(TokenServer):
    route = "/completion"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        if self.adapter:
            raise self.error(
                "cannot be asked for an adapter by name", 'Give its number in the option extra, as "lora"'
            )
        settings = {"n_predict": limit, "temperature": temperature, "seed": seed, "samplers": ["temperature"]}
        return {"prompt": tokens, "n_probs": 1, "return_tokens": True, "cache_prompt": True, **settings}

    def sampled(self, response: Json) -> Sampled:
        logprobs = [item["logprob"] for item in response["completion_probabilities"]]
        cached = response.get("timings", {}).get("cache_n")
        return Sampled(response["tokens"], logprobs, response["stop_type"] == "limit", cached)
