"""Exceptions as recorded data, so that a replayed body catches what the live one caught."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeVar

from shepherd.engine.code import module_name
from shepherd.errors import Interruption, ShepherdError
from shepherd.trace.events import Failure

E = TypeVar("E", bound=BaseException)
_MARK, _ORIGINAL = "__shepherd_interrupts__", "__shepherd_failure__"


def interrupting(error: E) -> E:
    """Mark someone else's exception, such as a custom model's, as an interruption."""
    setattr(error, _MARK, True)
    return error


def interrupts(error: BaseException) -> bool:
    """Whether this says nothing about the task, which should therefore stay unfinished."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(interrupts, error.exceptions))
    return isinstance(error, Interruption) or not isinstance(error, Exception) or hasattr(error, _MARK)


def _label(kind: type) -> str:
    return f"{module_name(kind.__module__)}:{kind.__qualname__}"


def _is_json(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool)


def describe(error: BaseException) -> Failure:
    if isinstance(original := vars(error).get(_ORIGINAL), Failure):
        return original
    args = list(error.__reduce__()[1] if isinstance(error, OSError) else error.args)
    return Failure(
        tuple(_label(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)),
        str(error),
        args if _is_json(args) and args != [str(error)] else None,
        {name: value for name, value in vars(error).items() if name[0] != "_" and _is_json(value)},
    )


def rebuild(failure: Failure, *, trusted: bool = True) -> Exception:
    """An exception of the recorded class, or of its nearest base that is loaded. Nothing is imported.

    An untrusted failure gets only Python's and Shepherd's own classes.
    """
    known: dict[str, type[Exception]] = {}
    todo = [Exception]
    while todo:
        kind = todo.pop()
        if trusted or kind.__module__ in ("builtins", ShepherdError.__module__):
            known[_label(kind)] = kind  # Of two classes with one name, the later one wins.
        todo += reversed(kind.__subclasses__())
    args = [failure.message] if failure.args is None else failure.args
    for kind in (known[label] for label in failure.types if label in known):
        with suppress(Exception):
            error = kind.__new__(kind, *args)  # Its own __init__ may want other arguments than it stores.
            builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            builtin.__init__(error, *args)  # type: ignore[misc]
            public = {name: value for name, value in failure.attributes.items() if not name.startswith("_")}
            vars(error).update(public, **{_ORIGINAL: failure})
            str(error)
            return error
    return ShepherdError(failure.message)
