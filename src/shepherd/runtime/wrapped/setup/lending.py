"""Lending the user's Claude Code or Codex to an image that has none, as the images of benchmarks do not."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shepherd.sandbox.protocol import HOST_IN_IMAGE

_CODEX_IN_NPM = ("../codex-linux-*", "node_modules/@openai/codex-linux-*", ".")
"""Where npm puts the package with Codex's program, from the package of its launcher."""


@dataclass(frozen=True)
class NativeProgram:
    """An agent's program that needs no Node.js. `installation` is the file itself, or a directory with its helpers."""

    name: str
    path: Path
    installation: Path

    def as_fallback(self) -> str:
        """Bash that has the name stand for the lent program, unless the image has its own."""
        return f"type {self.name} &>/dev/null || hash -p {shlex.quote(f'{HOST_IN_IMAGE}{self.path}')} {self.name}; "


def native_program(words: Sequence[str]) -> NativeProgram | None:
    """The host's program for a command that starts with `claude` or `codex`."""
    if not words or words[0] not in ("claude", "codex") or not (found := shutil.which(words[0])):
        return None
    path = Path(found).resolve()
    if path.name == "codex.js":
        places = (
            each for place in _CODEX_IN_NPM for each in path.parents[1].glob(f"{place}/vendor/*/bin/codex")
        )
        path = next(places, path).resolve()
    if not os.access(path, os.R_OK):
        return None
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
    package = path.parent.parent
    return NativeProgram(words[0], path, package if (package / "codex-package.json").exists() else path)
