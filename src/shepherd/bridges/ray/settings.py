"""The head's settings for reaching models, which its nodes take on. Keys are not among them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from shepherd.models import user_models
from shepherd.models.providers import PROVIDERS

_VARIABLES = (
    *(profile.url_name for profile in PROVIDERS.values()),
    *("OPENAI_API_VERSION", "AWS_REGION", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID", "SHEPHERD_MODEL"),
)


class ModelSettings(NamedTuple):
    variables: dict[str, str]
    file: bytes | None
    """The user's `models.toml`, if there is one."""

    @classmethod
    def here(cls) -> ModelSettings:
        path = Path(user_models.path())
        variables = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
        return cls(variables, path.read_bytes() if path.is_file() else None)

    def install(self, directory: str) -> None:
        os.environ.update(self.variables)
        if self.file is not None:
            (path := Path(directory, "models.toml")).write_bytes(self.file)
            os.environ["SHEPHERD_MODELS"] = str(path)
