"""A Harbor task's `task.toml`, as far as Shepherd acts on it. Other keys are passed over."""

from __future__ import annotations

import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from shepherd.sandbox.shell import is_secret
from shepherd.suites.example import SuiteError, read_text

Seconds = Annotated[float, Meta(gt=0)]
Variables = dict[Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")], str]
NetworkMode = Literal["public", "no-network", "allowlist"]
_TEMPLATE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?\}", re.S)


class Healthcheck(Struct, frozen=True):
    command: str
    interval_sec: Annotated[float, Meta(ge=0)] = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    retries: int = 3


class Environment(Struct, frozen=True):
    docker_image: str | None = None
    workdir: Annotated[str, Meta(pattern="^/")] | None = None
    env: Variables = {}
    network_mode: NetworkMode | None = None
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []


class Phase(Struct, frozen=True):
    timeout_sec: Seconds | None = None
    user: str | int | None = None
    env: Variables = {}
    network_mode: NetworkMode | None = None
    environment_mode: str = "shared"
    environment: Any = None


class Config(Struct, frozen=True):
    environment: Environment = Environment()
    agent: Phase = Phase()
    verifier: Phase = Phase()
    solution: Phase = Phase()
    steps: list[Any] = []

    def offline(self, phase: Phase) -> bool:
        """Whether a phase goes without the network. A list of allowed hosts cannot be enforced, so it allows none."""
        mode = phase.network_mode or self.environment.network_mode
        return mode != "public" if mode else not self.environment.allow_internet


def read_config(path: Path) -> Config:
    try:
        config = msgspec.convert(tomllib.loads(read_text(path)), Config, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise SuiteError(f"{path} is malformed: {error}.", hint="Mend it.") from None
    environment, verifier = config.environment, config.verifier
    needs = {
        "several steps": config.steps,
        "a separate environment for its verifier": verifier.environment_mode != "shared"
        or verifier.environment,
        "an accelerator": environment.gpus or environment.tpu,
        "MCP servers": environment.mcp_servers,
        environment.os: environment.os.lower() != "linux",
    }
    if missing := [what for what, needed in needs.items() if needed]:
        raise SuiteError(
            f"{path} asks for {missing[0]}, which Shepherd does not provide.", hint="Leave this task out."
        )
    return config


def exports(variables: Mapping[str, str]) -> str:
    """Shell commands that export the variables.

    `${NAME}` in a value is the sandbox's variable and never the host's, so a task cannot ask for a key.
    """
    lines = []
    for name, value in variables.items():
        word = shlex.quote(value)
        if template := _TEMPLATE.fullmatch(value):
            source = name if is_secret(template[1]) else template[1]  # A copy of a secret would be recorded.
            default = template[2]
            if default is None:
                word = f"${{{source}?'the task needs it; pass it with -e {source}'}}"
            else:
                word = f"${{{source}:-{shlex.quote(default)}}}"
        lines.append(f"{name}={word}; export {name}\n")
    return "".join(lines)
