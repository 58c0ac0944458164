"""Advising against a public name. It keeps working for good, so the warning names no removal."""

from __future__ import annotations

import typing_extensions


def deprecated(*, since: str, instead: str) -> typing_extensions.deprecated:
    """A decorator for a function, method or class. Each use then gives a `DeprecationWarning` at the caller's line."""
    return typing_extensions.deprecated(f"This is deprecated since Shepherd {since}. Use {instead} instead.")
