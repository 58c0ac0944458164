"""What a result records, so that it can be repeated."""

from __future__ import annotations

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import shepherd as sp
from shepherd.meta.validation import key_of

_PACKAGES = (
    "shepherd-substrate",
    "openai",
    "anthropic",
    "torch",
    "transformers",
    "math-verify",
    "bm25s",
    "ifbench",
)
"""Those that can change a score."""


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for name in _PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def plain(value: object) -> Any:
    """A setting as JSON. A model, task or tool is given by its name."""
    if isinstance(value, dict):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def of_task(task: sp.Task) -> dict[str, Any]:
    """Its options hold its seed, its temperature and any model of its own."""
    code = key_of(task.source())
    return {
        "name": task.name,
        "code": code,
        "arguments": plain(task.arguments),
        "options": plain(task.settings),
    }
