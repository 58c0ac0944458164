"""Where the weights are trained: in this process, or at a server."""

from __future__ import annotations

import asyncio
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from shepherd.errors import InvalidValue
from shepherd.extras import needed
from shepherd.meta.treerl import Sequence
from shepherd.models.registry import ModelLike
from shepherd.training.settings import Settings
from shepherd.training.tinker_learner import TinkerLearner, saved_model


class Backend(Protocol):
    @property
    def policy(self) -> ModelLike:
        """The model of the rollouts' scope."""

    @property
    def overlaps(self) -> bool:
        """Whether the next batch can be sampled during an update."""

    async def start(self, checkpoint: Path | None) -> None:
        """Begin from a folder that `saving` wrote, or afresh."""

    def sampling(self) -> AbstractAsyncContextManager[str | None]:
        """Within this, the present weights can be sampled from: under the name that it gives, or else as `policy`."""

    async def update(self, sequences: list[Sequence]) -> dict[str, float]: ...

    def saving(self, folder: Path) -> AbstractAsyncContextManager[None]:
        """Write a checkpoint into the folder. Earlier ones must stay usable until the block has ended."""

    async def close(self) -> None: ...


def check(model: str, settings: Settings, *, is_remote: bool) -> None:
    """Refuse what cannot be trained. `is_remote` says whether the rollouts run on other nodes."""
    provider, _, name = model.partition(":")
    if provider not in ("hf", "tinker") or not name:
        raise InvalidValue(
            f"{model!r} cannot be trained here.",
            hint="Give hf:NAME or tinker:NAME, or hand its batches to your own trainer.",
        )
    if provider == "hf" and is_remote:
        raise InvalidValue(
            f"{model} is trained in this process, where other nodes cannot sample from it.",
            hint="Leave out --ray, or train at a server, as tinker:NAME.",
        )
    if provider == "tinker" and settings.temperature != 1:
        raise InvalidValue(
            "A Tinker server computes its loss at temperature 1, so the samples have to be drawn there.",
            hint="Leave the temperature out.",
        )
    if provider == "tinker" and (settings.device or settings.dtype):
        raise InvalidValue("A Tinker server chooses its own device and dtype.", hint="Leave them out.")
    if provider == "tinker" and "@tinker://" in name:
        raise InvalidValue(
            f"{model} has weights for sampling, which cannot be trained further.",
            hint="Give the base model, with the directory of the run that is to be carried on.",
        )


async def backend_for(model: str, settings: Settings) -> Backend:
    provider, _, name = model.partition(":")
    if provider == "tinker":
        return TinkerLearner(model, settings)
    needed("peft", "train")
    from shepherd.training.learner import Learner

    return await asyncio.to_thread(Learner, name, settings)


def trained_model(model: str, checkpoint: Path) -> str:
    """The name under which a checkpoint of this model can be sampled from."""
    return saved_model(checkpoint) if model.startswith("tinker:") else f"hf:{checkpoint}"
