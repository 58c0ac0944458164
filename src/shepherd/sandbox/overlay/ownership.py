"""How many users an image's sandbox can have: all for root, the subordinate ids of another user, or else one."""

from __future__ import annotations

import os
import pwd
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.channel import Helper
from shepherd.sandbox.helper.messages import IdMap, Ready
from shepherd.sandbox.interpreter import start_helper


class Ownership(NamedTuple):
    flat: bool = False
    """Whether a sandbox can have only one user, who then owns every file."""
    subordinate: IdMap | None = None
    """The map of subordinate ids for the helper, if they are in use."""


def _ranges(path: str) -> list[tuple[int, int]]:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    try:
        with open(path, errors="replace") as file:
            rows = [line.strip().split(":") for line in file]
    except OSError:
        return []
    own = (row[1:] for row in rows if len(row) == 3 and row[0] in names)
    return [(int(start), int(count)) for start, count in own if start.isdecimal() and count.isdecimal()]


def subordinate_ids() -> IdMap | None:
    commands = []
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        ranges = _ranges(f"/etc/sub{kind}")
        program = shutil.which(f"new{kind}map")
        if not ranges or not program:
            return None
        words, inner = [0, own, 1], 1
        for start, count in ranges:
            words += [inner, start, count]
            inner += count
        commands.append([program, *map(str, words)])
    return {"commands": commands}


def _has_all_ids() -> bool:
    with open("/proc/self/uid_map") as file:
        return os.geteuid() == 0 and sum(int(line.split()[2]) for line in file) > 1


async def ownership(warn: Callable[[str], None]) -> Ownership:
    if _has_all_ids():
        return Ownership()
    why = "You have no subordinate ids"
    if ids := subordinate_ids():
        helper = Helper(partial(start_helper, "ids"), {"op": "enter_ids", "ids": ids, "then": ""})
        try:
            await helper.channel.expect(Ready)
            return Ownership(subordinate=ids)
        except SandboxUnavailable:
            why = "newuidmap refused your subordinate ids"
        finally:
            await helper.close()
    warn(
        f"{why}, so the image's owners are flattened: every file belongs to the user that a command runs as, and "
        "changing an owner or user succeeds but does nothing. For real owners, have the uidmap package installed, "
        "and a range given to you in /etc/subuid and /etc/subgid."
    )
    return Ownership(flat=True)
