"""Checking what a meta-agent is asked for, and knowing the same request again."""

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


def key_of(terms: object) -> str:
    """A digest that is the same in another process, where objects have other addresses."""
    return hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(terms)).encode()).hexdigest()
