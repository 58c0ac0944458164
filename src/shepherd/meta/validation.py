"""Validating a meta-agent's arguments, and a key by which a later call with the same arguments is recognised."""

from __future__ import annotations

import hashlib
import re

import shepherd as sp


def check_command(check: object) -> None:
    if not isinstance(check, str) or not check.strip():
        raise sp.InvalidValue(
            f"check cannot be {check!r}.", hint="Give a command that exits with 0 when all is well."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise sp.InvalidValue(f"{name} cannot be {value!r}.", hint=f"Give a whole number from {least} up.")


def close_if_coroutine(value: object) -> None:
    """For a task that was called where it should have been passed. Python would warn that it was never awaited."""
    if callable(close := getattr(value, "close", None)):
        close()


def key_of(arguments: object) -> str:
    """A digest that is the same in another process, where objects have other addresses."""
    return hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(arguments)).encode()).hexdigest()
