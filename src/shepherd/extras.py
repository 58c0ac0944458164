"""Importing what only an extra installs."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from shepherd.errors import ShepherdError


def advice(extra: str) -> str:
    return f"Install Shepherd with its {extra} extra, as in: pip install '.[{extra}]'"


def needed(module: str, extra: str = "", *, how: str = "") -> ModuleType:
    """`how` says how to get a module that no extra has."""
    try:
        return import_module(module)
    except ImportError as problem:
        raise ShepherdError(f"This needs {module} ({problem}). {how or advice(extra)}") from None
