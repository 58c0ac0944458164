"""The network that a branch's commands have, and telling the user when a run goes on without the one that it had."""

from __future__ import annotations

import shlex
from typing import Literal

Access = bool | Literal["host"] | list[str]
"""A value of `network`, or else the allowed hosts. It is recorded with each intent, and grants nothing."""


def flags(access: object) -> str:
    """The command line's flags for a recorded access."""
    if isinstance(access, list):
        return " ".join(f"--allow {shlex.quote(str(host))}" for host in access)
    return "--host-network" if access == "host" else "--network"


def changes(had: object, has: Access, *, has_processes: bool) -> list[str]:
    """Warnings for a run that `had` one access and is carried on with another."""
    warnings = []
    if isinstance(had, list):
        missing: object = [] if has in (True, "host") else [host for host in had if host not in (has or [])]
    else:
        missing = had if has not in (had, "host") else None
    if missing:
        warnings.append(f"This run had {flags(missing)}, which it now lacks. Give that again if it needs it.")
    if has_processes and has and isinstance(had, list) != isinstance(has, list):
        warnings.append(
            "Processes that come back with their memory keep the proxy settings that they started with, so they cannot "
            "use the network that is given now. With --processes restart they start again, and can."
        )
    return warnings
