"""`hf:NAME`: a transformers model in this process, which gives token ids and logprobs. Needs the `hf` extra."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any

from shepherd.errors import ModelError
from shepherd.extras import advice
from shepherd.models.hf_calls import Call, Sampling
from shepherd.models.hf_prompts import Prompter, as_text
from shepherd.models.protocol import Notices, Reply, Request, context_full
from shepherd.models.providers import Profile

if TYPE_CHECKING:
    from shepherd.models.hf_sampler import Sampler

MAX_OUTPUT_TOKENS = 2048


def loaded(name: str, device: str | None = None) -> tuple[Any, Any]:
    """A model and its tokenizer, by hub name or folder."""
    try:
        from shepherd.models.hf_sampler import load
    except ImportError as error:
        raise ModelError(f"hf:{name} needs torch and transformers ({error}).", hint=advice("hf")) from None
    try:
        return load(name, device)
    except Exception as error:  # The hub, the file system and each weight format have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"hf:{name} cannot be loaded ({reason}).",
            hint="Give a causal language model's hub name or folder.",
        ) from None


class HuggingFace:
    """Calls that overlap share their forward passes, on a thread of their own.

    `parts` is a model and its tokenizer, if they are loaded already. `seconds` counts the time spent on calls.
    """

    def __init__(self, model: str, parts: tuple[Any, Any] | None = None) -> None:
        self.model = model
        self.name = f"hf:{model}"
        self.seconds = 0.0
        self._parts = parts
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="shepherd-hf")
        self._inbox: deque[Call] = deque()
        self._closing = False
        self._notices = Notices(self.name)

    @classmethod
    def named(cls, name: str, profile: Profile) -> HuggingFace:
        return cls(name.partition(":")[2])

    @cached_property
    def _loaded(self) -> tuple[Sampler, Prompter]:
        model, tokenizer = self._parts or loaded(self.model)
        from shepherd.models.hf_sampler import Sampler

        return Sampler(model, tokenizer), Prompter(self.name, tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._parts:
            raise TypeError("a model that is being trained stays in its process")
        return HuggingFace, (self.model,)

    async def complete(self, request: Request) -> Reply:
        loop = asyncio.get_running_loop()
        request = as_text(request, self._notices)
        if request.extra:
            self._notices.left_out(request, "the option extra", "it is sent no request")

        def on_text(piece: str) -> None:
            if request.on_text and not call.abandoned:
                loop.call_soon_threadsafe(request.on_text, piece)

        call = Call(request, on_text)
        call.reply.set_running_or_notify_cancel()
        self._inbox.append(call)
        self._worker.submit(self._serve)
        try:
            return await asyncio.wrap_future(call.reply)
        finally:
            call.abandoned = True

    def _serve(self) -> None:
        active: list[Sampling] = []
        while (self._inbox or active) and not self._closing:
            started = time.perf_counter()
            while self._inbox:
                call = self._inbox.popleft()
                try:
                    if call.request.forced is None:
                        active.append(self._begin(call))
                    else:
                        call.reply.set_result(self._loaded[1].forced(call.request))
                except Exception as error:
                    call.reply.set_exception(error)
            try:
                self._step(active)
            except Exception as error:  # Such as running out of memory, which leaves the cache half written.
                self._loaded[0].forget()
                while active:
                    active.pop().call.reply.set_exception(
                        ModelError(f"{self.name} failed: {error}.", hint="Run fewer calls at once.")
                    )
            self.seconds += time.perf_counter() - started

    def _begin(self, call: Call) -> Sampling:
        (sampler, prompter), request = self._loaded, call.request
        prompt = prompter.encode(request)
        tokens = prompt.earlier + prompt.new
        room = sampler.context - len(tokens)
        if room <= 0:
            raise context_full(self.name, f"{len(tokens)} tokens, of {sampler.context}")
        limit = min(request.max_output_tokens or MAX_OUTPUT_TOKENS, room)
        # The prompt's length is part of the seed, so that each turn draws other numbers.
        random = Random(None if request.seed is None else f"{request.seed}/{len(tokens)}")
        return Sampling(call, prompt, tokens, limit, request.temperature, random)

    def _step(self, active: list[Sampling]) -> None:
        if not active:
            return
        sampler, prompter = self._loaded
        abandoned = [each for each in active if each.call.abandoned]
        for each in abandoned:
            active.remove(each)
            sampler.reader.release(each, active)
        if abandoned:
            return
        for each in sampler.step(active):
            call, sampled = each.call, each.tokens[-len(each.logprobs) :]
            ended = sampled[-1] in sampler.endings
            text = prompter.decode(sampled[:-1] if ended else sampled)
            ends_mid_character = text.endswith("\ufffd")
            if len(text) > call.shown and not ends_mid_character:
                call.on_text(text[call.shown :])
                call.shown = len(text)
            if ended or len(sampled) == each.limit:
                reply = prompter.recorded(
                    call.request, each.prompt, sampled, each.logprobs, ended, each.cached
                )
                active.remove(each)
                sampler.reader.release(each, active)
                call.reply.set_result(reply)

    async def forget(self) -> None:
        """Drop the prompt cache, as is needed once the weights have changed."""
        if "_loaded" in vars(self):
            await asyncio.wrap_future(self._worker.submit(self._loaded[0].forget))

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)
        vars(self).pop("_loaded", None)
