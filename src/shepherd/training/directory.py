"""A run's directory. `latest` is a link to the one whole checkpoint, which holds the figures up to it too."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from shepherd.errors import ShepherdError

Figures = dict[str, Any]
_UNSTATED = {"credit": "paper", "prefix_weight": 1.0}
"""How a run was trained whose checkpoint does not have these settings."""


def recorded_credit(path: Path) -> str | None:
    """How the run in a directory has given credit, if there is one. `RunDirectory` reports one that is damaged."""
    try:
        return str((_UNSTATED | json.loads((path / "latest" / "run.json").read_text())["terms"])["credit"])
    except (OSError, ValueError):
        return None


class RunDirectory:
    def __init__(self, path: Path, config: dict[str, Any], provenance: dict[str, Any] | None = None) -> None:
        """`config` holds the settings that must stay the same for the run to be carried on. `provenance` may change."""
        self._provenance = provenance or {}
        self.path = path
        self.latest = path / "latest"
        self.work = path / "rollouts"
        self._config = json.loads(json.dumps(config))  # In the form that it has once saved, for comparing.
        file = self.latest / "run.json"
        if path.exists() and not self.work.is_dir() and (path.is_file() or any(path.iterdir())):
            raise ShepherdError(f"{path} holds other files.", hint="Give the run a new or empty directory.")
        self.work.mkdir(parents=True, exist_ok=True)
        # Otherwise a repository around the run would count as the rollouts' own, and they could read it.
        (path / ".gitignore").write_text(f"/{self.work.name}/\n")
        try:
            saved = (
                json.loads(file.read_text())
                if self.latest.is_symlink()
                else {"terms": self._config, "history": []}
            )
        except (OSError, ValueError) as error:
            raise ShepherdError(
                f"{file} is damaged ({error}).", hint="Restore it, or give another directory."
            ) from None
        for name, value in self._config.items():
            if (earlier := (_UNSTATED | saved["terms"]).get(name)) != value:
                raise ShepherdError(
                    f"The run in {path} has {name} {earlier!r:.80}, not {value!r:.80}.",
                    hint="Give that to carry it on, or another directory for a new run.",
                )
        self.history: list[Figures] = saved["history"]

    def new_checkpoint(self) -> Path:
        """An empty folder for the last step's checkpoint."""
        folder = self.path / f"step-{self.history[-1]['step']}"
        if folder.resolve() == self.latest.resolve():
            folder = folder.with_name(f"{folder.name}.1")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def make_latest(self, folder: Path) -> None:
        old = self.latest.resolve() if self.latest.is_symlink() else None
        (folder / "run.json").write_text(
            json.dumps({"terms": self._config, "provenance": self._provenance, "history": self.history})
        )
        for file in (*folder.iterdir(), folder):
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        link = self.path / "latest.new"
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
        link.replace(self.latest)
        if old is not None and old.parent == self.path.resolve():
            shutil.rmtree(old)
        (self.path / "metrics.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in self.history))
