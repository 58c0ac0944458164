"""A LoRA adapter that a server trains, through the Tinker API."""

from __future__ import annotations

import asyncio
import json
import math
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from uuid import uuid4

from shepherd.errors import ModelError, ShepherdError
from shepherd.meta.treerl import Sequence
from shepherd.models.providers import profile_of
from shepherd.models.tinker import parts_of
from shepherd.models.tinker_service import RequestRefused, TinkerSession
from shepherd.training.export import to_tinker
from shepherd.training.settings import MAX_GRADIENT_NORM, Settings

_FILE = "tinker.json"


def saved_model(checkpoint: Path) -> str:
    """The name under which the weights of a checkpoint's folder can be sampled from."""
    return str(json.loads((checkpoint / _FILE).read_text())["model"])


def _loss_of(output: Any) -> float:
    """The hosted service adds the loss up itself, and SkyRL gives that of each token."""
    if "loss:sum" in output.metrics:
        return float(output.metrics["loss:sum"])
    return math.fsum(value for each in output.loss_fn_outputs for value in each["elementwise_loss"].data)


class TinkerLearner:
    """The server keeps the weights, and a checkpoint's folder only their names."""

    overlaps = True

    def __init__(self, model: str, settings: Settings) -> None:
        profile = profile_of(model)
        assert profile is not None
        self.policy, self._settings = model, settings
        self._service = TinkerSession.open(model, profile)
        self._trainer: Any = None
        self._weights = ""
        """The path of the present weights, as saved for sampling."""
        self._stored: list[str] = []
        """All that this run has saved at the server, and not deleted."""
        self._in_use: list[str] = []

    async def start(self, checkpoint: Path | None) -> None:
        if checkpoint is None:
            self._trainer = await self._new_trainer()
            await self._publish()
            return
        saved = json.loads((checkpoint / _FILE).read_text())
        self._trainer = await self._trainer_from(saved["state"])
        self._weights, self._stored = parts_of(saved["model"])[1], saved["stored"]

    async def _new_trainer(self) -> Any:
        shape = {"rank": self._settings.rank, "seed": self._settings.seed, "train_unembed": False}
        create = self._service.client.create_lora_training_client
        return await self._service.call(partial(create, parts_of(self.policy)[0], **shape))

    async def _trainer_from(self, state: str) -> Any:
        create = self._service.client.create_training_client_from_state_with_optimizer
        try:
            return await self._service.call(partial(create, state))
        except RequestRefused as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
        trainer = await self._new_trainer()
        await self._service.load_into(trainer.model_id, state)
        return trainer

    async def _store(self, save: Any) -> str:
        path: str = (await self._service.call(partial(save, f"shepherd-{uuid4().hex[:12]}"))).path
        self._stored.append(path)
        return path

    async def _publish(self) -> None:
        self._weights = await self._store(self._trainer.save_weights_for_sampler)

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[str]:
        self._in_use.append(weights := self._weights)
        try:
            yield f"{self.policy}@{weights}"
        finally:
            self._in_use.remove(weights)

    async def _datums(self, sequences: list[Sequence]) -> list[Any]:
        """The server adds up the tokens' losses, so the advantages are scaled to make that their mean."""
        count = sum(sum(each.mask) for each in sequences)
        scaled = [
            replace(each, advantages=[value / count for value in each.advantages])
            for each in sequences
            if any(each.advantages)
        ]
        if not any(any(each.off_policy) for each in scaled):
            return to_tinker(scaled)
        present = await self._service.call(partial(self._trainer.create_sampling_client, self._weights))
        return await asyncio.to_thread(to_tinker, scaled, present)

    async def update(self, sequences: list[Sequence]) -> dict[str, float]:
        settings, call = self._settings, self._service.call
        if not (datums := await self._datums(sequences)):
            return {"loss": 0.0}
        clip = {"clip_low_threshold": 1 - settings.clip, "clip_high_threshold": 1 + settings.clip}
        # The betas stay the API's own. In SkyRL's bfloat16, the usual 0.999 would round to 1 and make every weight NaN.
        adam = self._service.sdk.AdamParams(
            learning_rate=settings.learning_rate, grad_clip_norm=MAX_GRADIENT_NORM
        )
        for _ in range(settings.epochs):
            loss = _loss_of(await call(partial(self._trainer.forward_backward, datums, "ppo", clip)))
            if not math.isfinite(loss):
                raise ShepherdError(
                    "The loss is not finite.", hint="Start a new run with a lower learning rate."
                )
            await call(partial(self._trainer.optim_step, adam))
        await self._publish()
        return {"loss": loss}

    @asynccontextmanager
    async def saving(self, folder: Path) -> AsyncIterator[None]:
        state = await self._store(self._trainer.save_state)
        needed = {state, self._weights, *self._in_use}
        saved = {"model": f"{self.policy}@{self._weights}", "state": state}
        (folder / _FILE).write_text(
            json.dumps({**saved, "stored": [each for each in self._stored if each in needed]})
        )
        yield
        for path in [each for each in self._stored if each not in needed]:
            self._stored.remove(path)
            try:
                await self._service.delete(path)
            except ModelError as error:
                warnings.warn(f"{path} is no longer needed, and stays. {error.cause}", stacklevel=1)

    async def close(self) -> None:
        await self._service.close()
