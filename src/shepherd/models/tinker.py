"""`tinker:BASE` and `tinker:BASE@CHECKPOINT`: sampling through the Tinker API, in token ids.

BASE is the base model's hub name, from which the tokenizer and chat template come. CHECKPOINT is the `tinker://` path
of weights that were saved for sampling.
"""

from __future__ import annotations

import asyncio
import re
from functools import partial
from typing import Any

from shepherd.errors import ModelError
from shepherd.models.hf import MAX_OUTPUT_TOKENS
from shepherd.models.hf_prompts import as_text, served_prompter, turn_seed
from shepherd.models.protocol import Notices, Reply, Request, context_full
from shepherd.models.providers import Profile
from shepherd.models.tinker_service import TinkerSession

_TOO_LONG = re.compile(r"context (window|length)|maximum (model|sequence) length", re.IGNORECASE)


def parts_of(name: str) -> tuple[str, str]:
    """The base model and the checkpoint, which may be empty."""
    base, separator, path = name.partition(":")[2].partition("@tinker://")
    return base, f"tinker://{path}" if separator else ""


class Tinker:
    def __init__(self, name: str, profile: Profile) -> None:
        self.name = name
        self._base, self._checkpoint = parts_of(name)
        self._prompter = served_prompter(f"tinker:{self._base}", self._base)
        self._service = TinkerSession.open(name, profile)
        self._notices, self._wait = Notices(name), profile.wait
        self._connecting = asyncio.Lock()
        self._client: Any = None

    @classmethod
    def named(cls, name: str, profile: Profile) -> Tinker:
        return cls(name, profile)

    async def _sampling_client(self) -> Any:
        weights = {"model_path": self._checkpoint} if self._checkpoint else {"base_model": self._base}
        async with self._connecting:
            if self._client is None:
                from tinker.lib.retry_handler import RetryConfig

                # A server can pass its health check while every sample fails, which the SDK would retry for hours.
                retries = RetryConfig(progress_timeout=self._wait)
                create = partial(self._service.client.create_sampling_client, **weights, retry_config=retries)
                self._client = await self._service.call(create)
        return self._client

    async def complete(self, request: Request) -> Reply:
        request, sdk = as_text(request, self._notices), self._service.sdk
        if request.forced is not None:
            return self._prompter.forced(request)
        if request.extra:
            self._notices.left_out(request, "the option extra", "its SDK takes no other fields")
        prompt, client = self._prompter.encode(request), await self._sampling_client()
        tokens = prompt.earlier + prompt.new
        settings = sdk.SamplingParams(
            max_tokens=request.max_output_tokens or MAX_OUTPUT_TOKENS,
            temperature=1.0 if request.temperature is None else request.temperature,
            seed=turn_seed(request, tokens),
            stop=self._prompter.endings,
        )
        sample = partial(client.sample, sdk.ModelInput.from_ints(tokens), 1, settings)
        try:
            (sampled,) = (await self._service.call(sample, request.on_outage)).sequences
        except ModelError as error:
            raise context_full(self.name, error.cause) if _TOO_LONG.search(error.cause) else error from None
        ids, logprobs = list(sampled.tokens), list(sampled.logprobs or ())
        if not ids or len(ids) != len(logprobs) or not all(each <= 0.001 for each in logprobs):
            raise self._service.error("gave no token ids with logprobs", "Check the server's log")
        ended = ids[-1] in self._prompter.endings
        reply = self._prompter.recorded(request, prompt, ids, logprobs, ended, 0)
        if request.on_text:
            request.on_text(reply.message.content)
        return reply

    async def close(self) -> None:
        await self._service.close()
