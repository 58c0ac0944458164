"""`hf:NAME`: a transformers model in this process, which gives token ids and logprobs. Needs the `hf` extra."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from shepherd.errors import ModelError
from shepherd.models.hf_prompts import Prompter
from shepherd.models.protocol import Reply, Request, context_full
from shepherd.trace.messages import Usage

if TYPE_CHECKING:
    from shepherd.models.hf_sampler import Sampler

MAX_OUTPUT_TOKENS = 2048


class HuggingFace:
    """Calls run one at a time on a thread of their own, so the first sibling fills the cache for the rest."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.name = f"hf:{model}"
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="shepherd-hf")

    @cached_property
    def _loaded(self) -> tuple[Sampler, Prompter]:
        try:
            from shepherd.models.hf_sampler import Sampler
        except ImportError as error:
            raise ModelError(
                f"{self.name} needs torch and transformers ({error}). Install Shepherd with its hf extra, as "
                "in: pip install '.[hf]'"
            ) from None
        try:
            sampler = Sampler(self.model)
        except (
            Exception
        ) as error:  # The hub, the file system and each weight format have errors of their own.
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{self.name} cannot be loaded ({reason}). Give a causal language model's hub name or folder."
            ) from None
        return sampler, Prompter(self.name, sampler.tokenizer)

    async def complete(self, request: Request) -> Reply:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def on_text(piece: str) -> None:
            if request.on_text and not abandoned.is_set():
                loop.call_soon_threadsafe(request.on_text, piece)

        try:
            return await loop.run_in_executor(self._worker, self._complete, request, on_text, abandoned)
        finally:
            abandoned.set()

    def _complete(
        self, request: Request, on_text: Callable[[str], None], abandoned: threading.Event
    ) -> Reply:
        sampler, prompter = self._loaded
        prompt = prompter.encode(request)
        tokens = prompt.earlier + prompt.new
        if (room := sampler.context - len(tokens)) <= 0:
            raise context_full(self.name, f"{len(tokens)} tokens, of {sampler.context}")
        limit = min(request.max_output_tokens or MAX_OUTPUT_TOKENS, room)
        cached = sampler.seek(tokens)
        sampled: list[int] = []
        logprobs: list[float] = []
        shown = 0
        for token, logprob in sampler.sample(tokens, limit, request.temperature, request.seed, abandoned):
            sampled.append(token)
            logprobs.append(logprob)
            text = prompter.decode([each for each in sampled if each not in sampler.endings])
            if len(text) > shown and not text.endswith("\ufffd"):  # Else the rest of a character is to come.
                on_text(text[shown:])
                shown = len(text)
        ended = bool(sampled) and sampled[-1] in sampler.endings
        return Reply(
            prompter.reply(request, prompt, sampled, ended),
            Usage(len(tokens), len(sampled), cached, calls=1),
            "" if ended else "length",
            {
                "prompt_offset": len(prompt.earlier),
                "new_prompt_token_ids": prompt.new,
                "completion_token_ids": sampled,
                "logprobs": logprobs,
            },
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)
        vars(self).pop("_loaded", None)
