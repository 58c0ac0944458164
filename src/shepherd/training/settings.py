"""The settings of a training run."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shepherd.errors import InvalidValue
from shepherd.meta.treerl import Credit

MAX_GRADIENT_NORM = 1.0
CHANGEABLE = ("steps", "tokens", "eval_every", "save_every", "jobs", "keep", "parquet", "device", "report_to")
"""The settings that may change when a run is carried on."""
_COUNTS = ("steps", "tokens", "tasks_per_step", "roots", "rank", "epochs", "eval_every", "save_every", "jobs")
_AMOUNTS = ("learning_rate", "clip", "temperature", "command_timeout")


@dataclass(frozen=True, kw_only=True)
class Settings:
    steps: int | None = None
    """The run ends after this many batches, or once the policy has generated `tokens`. With neither, it is 100."""
    tokens: int | None = None
    tasks_per_step: int = 2
    roots: int = 8
    branches: int = 4
    """0 is flat GRPO."""
    choose: str = "progress"
    advisor: str | None = None
    """The meta-agent's model, for `choose="model"`."""
    suggest: bool = False
    learning_rate: float = 5e-4
    rank: int = 8
    clip: float = 0.2
    epochs: int = 1
    """Optimiser steps on each batch."""
    temperature: float = 1.0
    command_timeout: float = 60
    eval_every: int = 10
    save_every: int = 1
    seed: int = 0
    jobs: int = 32
    device: str | None = None
    dtype: str | None = None
    keep: bool = False
    parquet: bool = False
    report_to: str | None = None
    """Where the figures also go: "tensorboard", "wandb" or "none". By default the first, if its writer is installed."""
    credit: str | None = None
    """How the actions before a fork are judged: "siblings", "paper" or "value".

    By default it is that of the run being carried on, or "paper" if there is a `prefix_weight`, or else "siblings".
    """
    prefix_weight: float = 1.0

    def __post_init__(self) -> None:
        for name in (*_COUNTS, *_AMOUNTS):
            value = getattr(self, name)
            if value is None and name in ("steps", "tokens"):
                continue
            kind, noun = (int, "whole number") if name in _COUNTS else (int | float, "number")
            if not (isinstance(value, kind) and 0 < value < math.inf):
                raise InvalidValue(f"{name} cannot be {value!r}.", hint=f"Give a {noun} above 0.")
        Credit("paper" if self.credit is None else self.credit, self.prefix_weight)
        if self.roots < 2 and not self.branches:
            raise InvalidValue(
                "One root with no branches has nothing to be compared with.", hint="Give more of either."
            )
        if self.report_to not in (None, "tensorboard", "wandb", "none"):
            raise InvalidValue(
                f"report_to cannot be {self.report_to!r}.", hint="Give tensorboard, wandb or none."
            )
        if self.dtype not in (None, "float32", "bfloat16"):
            raise InvalidValue(f"dtype cannot be {self.dtype!r}.", hint="Give float32 or bfloat16.")

    def is_over(self, steps: int, tokens: int) -> bool:
        most = self.steps or (math.inf if self.tokens else 100)
        return steps >= most or tokens >= (self.tokens or math.inf)
