"""A model with a LoRA adapter, its optimiser, and the policy that samples from it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file

from shepherd.errors import ShepherdError
from shepherd.meta.treerl import Sequence
from shepherd.models.hf import HuggingFace, loaded
from shepherd.training.loss import backward
from shepherd.training.settings import MAX_GRADIENT_NORM, Settings


class Learner:
    overlaps = False

    def __init__(self, name: str, settings: Settings) -> None:
        base, self._tokenizer = loaded(name, settings.device)
        torch.manual_seed(settings.seed)
        adapter = peft.LoraConfig(r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear")
        self._settings = settings
        self._model = peft.get_peft_model(
            base.to(getattr(torch, settings.dtype)) if settings.dtype else base, adapter
        )
        self._model.eval()
        self._weights = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, settings.learning_rate, weight_decay=0)
        self.policy = HuggingFace(name, (self._model, self._tokenizer))

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[None]:
        """Merge the adapter in meanwhile, which samples faster. Only in float32 can that be undone exactly enough."""
        merged = self._model.dtype == torch.float32
        if merged:
            self._model.merge_adapter()
        try:
            yield
        finally:
            await self.policy.forget()
            if merged:
                self._model.unmerge_adapter()

    async def update(self, sequences: list[Sequence]) -> dict[str, float]:
        return await asyncio.to_thread(self._update, sequences)

    def _update(self, sequences: list[Sequence]) -> dict[str, float]:
        settings, figures = self._settings, {"loss": 0.0, "gradient_norm": 0.0}
        if not any(any(each.advantages) for each in sequences):
            return figures
        for _ in range(settings.epochs):
            figures["loss"] = backward(
                self._model, sequences, clip=settings.clip, temperature=settings.temperature
            )
            norm = torch.nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM)
            if not norm.isfinite():
                raise ShepherdError(
                    "The gradients are not finite.", hint="Start a new run with a lower learning rate."
                )
            figures["gradient_norm"] = float(norm)
            self._optimizer.step()
            self._optimizer.zero_grad()
        return figures

    @asynccontextmanager
    async def saving(self, folder: Path) -> AsyncIterator[None]:
        """Write a checkpoint, which `hf:FOLDER` can load as a model."""
        self._model.save_pretrained(folder, save_embedding_layers=False)
        self._tokenizer.save_pretrained(folder)
        torch.save(self._optimizer.state_dict(), folder / "optimizer.pt")
        yield

    async def start(self, checkpoint: Path | None) -> None:
        if checkpoint is not None:
            peft.set_peft_model_state_dict(self._model, load_file(checkpoint / "adapter_model.safetensors"))
            self._optimizer.load_state_dict(
                torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True)
            )

    async def close(self) -> None:
        await self.policy.close()
