"""How much a scope's commands may use."""

from __future__ import annotations

import os

from msgspec import Struct, structs

from shepherd.errors import InvalidValue

_LEAST = {"memory": 1 << 20, "processes": 1, "output": 2, "file_size": 1 << 16}


class Limits(Struct, frozen=True, kw_only=True):
    """Sizes are in bytes."""

    memory: int = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    """The memory of all of a scope's processes together. Past this limit, the largest process is killed."""
    processes: int = 4096
    """The number of a scope's processes and threads. Past this limit, all are killed."""
    output: int = 1 << 20
    """What is kept of each stream of a command: its start and its end."""
    file_size: int = 32 << 30
    """The size of any one file. Past this limit, a write fails."""

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            if not isinstance(value, int) or not _LEAST[name] <= value < 1 << 60:
                raise InvalidValue(
                    f"The limit {name} cannot be {value!r}.",
                    hint=f"Give a whole number from {_LEAST[name]} up.",
                )
