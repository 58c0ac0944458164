"""How a task runs, as opposed to what it is asked."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any, TypedDict, cast

from shepherd.engine.code import Definition
from shepherd.errors import InvalidValue
from shepherd.models import registry
from shepherd.models.registry import ModelLike


class Options(TypedDict, total=False):
    """Subtasks inherit all but `system`, `examples` and `tools`. The three limits bound each agent loop."""

    model: ModelLike | None
    system: str | None
    examples: Sequence[tuple[str, str]] | None
    tools: Sequence[Definition] | None
    temperature: float | None
    seed: int | None
    max_output_tokens: int | None
    effort: str | None
    extra: dict[str, Any] | None
    text_mode: bool | None
    context_window: int | None
    max_turns: int | None
    max_tokens: int | None
    timeout: float | None


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(each, str) for each in value)
    )


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(each) for key, each in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    )


def checked_extra(extra: dict[str, Any]) -> dict[str, Any]:
    """A copy of the option. With one of these fields in it, the trace would not say what was asked, or of whom."""
    if not isinstance(extra, dict):
        raise InvalidValue(f"The option extra cannot be {extra!r}.", hint=f"Give {_RULES['extra'][0]}.")
    if own := extra.keys() & {"model", "stream", "messages", "input", "contents"}:
        raise InvalidValue(f"The option extra cannot set the field {min(own)}.", hint="Leave it out.")
    return copy.deepcopy(extra)


_POSITIVE = "a positive number", lambda value: isinstance(value, int | float) and value > 0
_COUNT = "a positive integer", lambda value: isinstance(value, int) and value > 0
_RULES: dict[str, Any] = {
    "system": ("a string", lambda value: isinstance(value, str)),
    "examples": (
        "a list of pairs of a prompt and its reply",
        lambda value: isinstance(value, list | tuple) and all(map(_is_pair, value)),
    ),
    "tools": (
        "a list of functions made with @sp.tool or @sp.task, or of sp.mcp_tools(FILE)",
        lambda value: isinstance(value, list | tuple) and all(isinstance(each, Definition) for each in value),
    ),
    "temperature": ("a number from 0 up", lambda value: isinstance(value, int | float) and value >= 0),
    "seed": ("an integer", lambda value: isinstance(value, int)),
    "effort": (
        'a word such as "low" or "high"',
        lambda value: isinstance(value, str) and value.isidentifier(),
    ),
    "extra": ("a JSON object of request fields", lambda value: isinstance(value, dict) and _is_json(value)),
    "text_mode": ("True or False", lambda value: isinstance(value, bool)),
    "max_output_tokens": _COUNT,
    "context_window": _COUNT,
    "max_turns": _COUNT,
    "max_tokens": _COUNT,
    "timeout": _POSITIVE,
}


def combine(base: Options, changes: Options) -> Options:
    """`base` with these changes, checked. None leaves an option as it is."""
    given: Any = {name: value for name, value in changes.items() if value is not None}
    for name, value in given.items():
        if name == "model":
            registry.check(value)
        elif name not in _RULES:
            raise InvalidValue(f"There is no option {name}. The options are: model, {', '.join(_RULES)}.")
        elif not _RULES[name][1](value):
            raise InvalidValue(f"The option {name} cannot be {value!r}.", hint=f"Give {_RULES[name][0]}.")
    if "extra" in given:
        given["extra"] = checked_extra(given["extra"])
    return {**base, **given}


def without(options: Options, names: Collection[str]) -> Options:
    return cast(Options, {name: value for name, value in options.items() if name not in names})


def inherited(options: Options) -> Options:
    return without(options, ("system", "examples", "tools"))
