"""What a task's body can call."""

from __future__ import annotations

import os
import time
from datetime import UTC, datetime
from random import Random
from typing import Any, Literal, TypeVar, Unpack, overload

from shepherd.engine import options
from shepherd.engine.current import current_branch, on_current
from shepherd.engine.options import Options
from shepherd.engine.run import TaskContext, current_context
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime import effects
from shepherd.runtime.agent.loop import ask_once
from shepherd.runtime.scope import Scope, scope_of
from shepherd.runtime.values import Type
from shepherd.trace.events import Observed, ShellOutcome

T = TypeVar("T")


def current() -> Scope:
    """The scope of the running task."""
    return scope_of(current_branch("sp.current()"))


async def sh(command: str, *, timeout: float | None = 600) -> ShellOutcome:
    """Run bash in the scope of the running task."""
    return await scope_of(current_branch("sp.sh()")).sh(command, timeout=timeout)


async def sleep(seconds: float) -> None:
    """A recorded wait, which takes no time in a replay."""
    await scope_of(current_branch("sp.sleep()")).emit(effects.sleep_intent(seconds))


@overload
async def ask(prompt: str, /, **given: Unpack[Options]) -> str: ...
@overload
async def ask(prompt: str, /, returns: type[T], **given: Unpack[Options]) -> T: ...
async def ask(prompt: str, /, returns: Any = str, **given: Unpack[Options]) -> Any:
    """One model call. With `returns`, the reply is validated as that type, and asked for again if invalid."""
    if not isinstance(prompt, str):
        raise InvalidValue(f"The prompt is a {type(prompt).__name__}.", hint="Give text.")
    if given.get("tools"):
        raise InvalidValue(
            "sp.ask makes one call and runs no tools.", hint="Give them to a task with a docstring."
        )

    async def work(context: TaskContext) -> Any:
        return await ask_once(
            context, prompt, Type(returns, "The reply"), options.combine(context.options, given)
        )

    return await on_current("sp.ask()", work)


def observed(name: Literal["now", "random"]) -> Any:
    value = time.time() if name == "now" else os.urandom(16).hex()
    if (context := current_context()) is None:
        raise ShepherdError(
            f"sp.{name}() works only inside a task.", hint="Elsewhere, use the standard library."
        )
    event = context.run.observe(context, Observed(name), lambda: (value, None)).event
    assert isinstance(event, Observed)
    return event.value


def now() -> datetime:
    """The time, recorded, so that a replayed body sees the same."""
    return datetime.fromtimestamp(observed("now"), UTC)


def random() -> Random:
    """A random generator whose seed is recorded, so that a replayed body draws the same."""
    return Random(observed("random"))
