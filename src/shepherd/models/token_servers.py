"""`vllm:NAME`, `sglang:NAME` and `llamacpp:NAME`: servers that are sent token ids, and give ids and logprobs back.

NAME is the model's hub name or folder, from which the tokenizer and chat template come. Sampling is from the whole
distribution, whatever the server's defaults.
"""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import openai

from shepherd.errors import ModelError
from shepherd.models.hf import MAX_OUTPUT_TOKENS
from shepherd.models.hf_prompts import Prompter
from shepherd.models.hosted import Hosted, StreamCut
from shepherd.models.protocol import Reply, Request
from shepherd.models.wire import Json


class Sampled(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cut: bool
    cached: int | None


class TokenServer(Hosted):
    variables = "OPENAI"
    default_url = "http://127.0.0.1:8000/v1"
    route: ClassVar[str]

    def __init__(self, model: str) -> None:
        super().__init__(model, openai, openai.AsyncOpenAI)
        try:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"The tokenizer of {self.name} cannot be loaded ({reason}).",
                hint="Install transformers and jinja2, and give the served model's hub name or folder.",
            ) from None
        self._prompter, self._special = Prompter(self.name, tokenizer), tokenizer.added_tokens_decoder

    @abstractmethod
    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json: ...

    @abstractmethod
    def sampled(self, response: Json) -> Sampled: ...

    async def complete(self, request: Request, extra: Json | None = None) -> Reply:
        if request.forced is not None:
            return self._prompter.forced(request)
        return await super().complete(request, extra)

    def body(self, request: Request) -> Json:
        prompt, limit = self._prompter.encode(request), request.max_output_tokens or MAX_OUTPUT_TOKENS
        tokens, temperature = prompt.earlier + prompt.new, request.temperature
        # The prompt's length is part of the seed, so that each turn draws other numbers.
        seed = None if request.seed is None else (request.seed + 1_000_003 * len(tokens)) % 2**31
        return self.request_body(tokens, limit, 1.0 if temperature is None else temperature, seed)

    @asynccontextmanager
    async def send(self, body: Json) -> AsyncIterator[Any]:
        url = str(self.client.base_url).rstrip("/").removesuffix("/v1") + self.route
        response = await self.client.post(url, body=body, cast_to=bytes)

        async def read() -> bytes:
            return bytes(response)

        yield SimpleNamespace(headers={}, read=read)

    @staticmethod
    async def gather(events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        raise StreamCut("a stream, where none was asked for")

    def read(self, response: Json, request: Request) -> Reply:
        try:
            tokens, logprobs, cut, cached = self.sampled(response)
        except (LookupError, TypeError):
            tokens = []
        if not tokens or len(tokens) != len(logprobs):
            raise self._error(
                "gave no token ids with logprobs", f"Check that it is a recent {self.provider} server"
            )
        prompt, ended = self._prompter.encode(request), not cut and tokens[-1] in self._special
        reply = self._prompter.recorded(request, prompt, tokens, logprobs, ended, cached or 0)
        return dataclasses.replace(reply, stop="length" if cut else "")


class VLLM(TokenServer):
    provider = "vllm"
    route = "/v1/completions"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        uncut = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
        settings = {"max_tokens": limit, "temperature": temperature, "seed": seed, **uncut}
        return {"model": self.model, "prompt": tokens, "logprobs": 0, "return_token_ids": True, **settings}

    def sampled(self, response: Json) -> Sampled:
        choice = response["choices"][0]
        details = (response.get("usage") or {}).get("prompt_tokens_details") or {}
        cut = choice["finish_reason"] == "length"
        return Sampled(
            choice["token_ids"], choice["logprobs"]["token_logprobs"], cut, details.get("cached_tokens")
        )


class SGLang(TokenServer):
    provider = "sglang"
    route = "/generate"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        settings = {"max_new_tokens": limit, "temperature": temperature, "top_p": 1, "top_k": -1}
        return {"input_ids": tokens, "return_logprob": True, "sampling_params": settings}

    def sampled(self, response: Json) -> Sampled:
        about = response["meta_info"]
        reason = about["finish_reason"]["type"]
        if reason == "abort":
            raise StreamCut(about["finish_reason"])
        items = about["output_token_logprobs"]
        return Sampled(
            [i[1] for i in items], [i[0] for i in items], reason == "length", about.get("cached_tokens")
        )


class LlamaCpp(TokenServer):
    provider = "llamacpp"
    route = "/completion"

    def request_body(self, tokens: list[int], limit: int, temperature: float, seed: int | None) -> Json:
        settings = {"n_predict": limit, "temperature": temperature, "seed": seed, "samplers": ["temperature"]}
        return {"prompt": tokens, "n_probs": 1, "return_tokens": True, "cache_prompt": True, **settings}

    def sampled(self, response: Json) -> Sampled:
        logprobs = [item["logprob"] for item in response["completion_probabilities"]]
        cached = response.get("timings", {}).get("cache_n")
        return Sampled(response["tokens"], logprobs, response["stop_type"] == "limit", cached)
