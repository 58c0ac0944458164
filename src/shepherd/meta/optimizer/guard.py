"""Keeping a candidate to the models that the user chose, so that no gain comes from a stronger one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

import shepherd as sp
from shepherd.meta.scratch import scratch_fork
from shepherd.meta.transcripts import model_intents


@sp.task
async def name_model() -> None:
    await sp.ask("")


@dataclass(frozen=True)
class ModelGuard:
    """An interceptor that keeps a candidate to the models that match these patterns."""

    allowed: tuple[str, ...]

    def __call__(self, intent: sp.events.Intent) -> sp.Deny | None:
        if isinstance(intent, sp.events.ModelIntent) and not any(
            intent.model == each or fnmatchcase(intent.model, each) for each in self.allowed
        ):
            return sp.Deny(
                f"A candidate may not change the model, unless --allow-model {intent.model} is given."
            )
        return None


async def default_model(scope: sp.Scope) -> str:
    """The name under which the scope's own model is recorded, from a call that is not made."""
    async with scratch_fork(scope) as scratch:
        with scratch.intercept(ModelGuard(())), suppress(sp.Denied):
            await scratch.run(name_model)
        return model_intents(scratch.log())[-1].model
