"""Amounts of bytes as people write them."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from shepherd.errors import InvalidValue

_UNITS = ["", "K", "M", "G", "T"]


def parse_size(text: str) -> int:
    """The bytes in a size such as 512M or 1.5G, where the units are powers of 1024."""
    parts = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not parts:
        raise InvalidValue(
            f"{text!r:.40} is not a size.", hint="Write a number, with K, M, G or T if you like."
        )
    return int(float(parts[1]) * 1024 ** _UNITS.index(parts[2]))


def format_size(size: int) -> str:
    power = min(max(size, 1).bit_length() - 1, 49) // 10
    return f"{size / 1024**power:.1f} {_UNITS[power]}iB" if power else f"{size} B"


def disk_use(directory: str, *, unopened: str = "") -> int:
    """The blocks allocated under a directory, as far as it can be read, less those under `unopened`."""
    total, todo = 0, [directory]
    while todo:
        with suppress(OSError), os.scandir(todo.pop()) as entries:
            for entry in entries:
                total += entry.stat(follow_symlinks=False).st_blocks * 512
                if entry.is_dir(follow_symlinks=False) and entry.path != unopened:
                    todo.append(entry.path)
    return total
