"""The state of one call to a transformers model, which the model's front end and its sampler share."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from random import Random

from shepherd.models.hf_prompts import Prompt
from shepherd.models.protocol import Reply, Request


@dataclass(eq=False)
class Call:
    request: Request
    on_text: Callable[[str], None]
    reply: Future[Reply] = field(default_factory=Future)
    abandoned: bool = False
    shown: int = 0


@dataclass(eq=False)
class Sampling:
    call: Call
    prompt: Prompt
    tokens: list[int]
    """The prompt, and then what has been sampled."""
    limit: int
    temperature: float | None
    random: Random
    logprobs: list[float] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """An item for each token that the model has read."""
    cached: int = 0
