"""What else the kernel keeps for a whole process: its directories, its limits, and the settings of prctl."""

from __future__ import annotations

import os
import resource
import struct

from shepherd.sandbox.checkpoint import abi, procfs
from shepherd.sandbox.checkpoint.abi import PAGE, PR, PROT, SYS, words
from shepherd.sandbox.checkpoint.blobs import SHARED_DIRECTORY
from shepherd.sandbox.checkpoint.procfs import STAT
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import MayFail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.paths import Paths
    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.checkpoint.tracee import Call, Tracee

_LIMITS = range(16)
_PROTECTION_KEYS = range(1, 16)
_SET_MM_MAP, _MM_MAP_BYTES = 14, 104
_MEMBARRIER_GET_REGISTRATIONS = 1 << 9


def _limit(pid: int, which: int) -> list[int]:
    """The soft and the hard one. No limit is the largest number, which Python before 3.15 gives as -1."""
    return [each % (1 << 64) for each in resource.prlimit(pid, which)]


def outside(pid: int, opener: Paths) -> Record:
    """What is read without the process's help. Other processes can change some of it."""
    found: Record = {"limits": [_limit(pid, which) for which in _LIMITS]}
    for name in ("cwd", "root", "exe"):
        path = procfs.link(f"{pid}/{name}")
        found[name] = path if opener.leads_to(path, os.stat(f"/proc/{pid}/{name}")) else None
    if found["exe"] is None or found["root"] is None:
        raise Refusal("its program has been deleted or replaced")
    return found


def save(leader: Tracee, status: dict[str, str], opener: Paths) -> Record:
    stat = procfs.stat(leader.tid)
    last_page = leader.scratch[1] - PAGE
    heap_end, is_subreaper, no_huge_pages, no_writable_code, barriers, *keys = leader.run(
        [
            (SYS.brk, 0),
            (SYS.prctl, PR.GET_CHILD_SUBREAPER, bytes(4)),
            (SYS.prctl, PR.GET_THP_DISABLE),
            MayFail((SYS.prctl, PR.GET_MDWE)),
            MayFail((SYS.membarrier, _MEMBARRIER_GET_REGISTRATIONS)),
            # Only a key that the process has allocated can be put on a page.
            *(
                MayFail((SYS.pkey_mprotect, last_page, PAGE, PROT.READ_WRITE, key))
                for key in _PROTECTION_KEYS
            ),
        ]
    )
    before_heap = (STAT.START_CODE, STAT.END_CODE, STAT.START_DATA, STAT.END_DATA, STAT.START_BRK)
    after_heap = (STAT.START_STACK, STAT.ARG_START, STAT.ARG_END, STAT.ENV_START, STAT.ENV_END)
    return {
        **outside(leader.tid, opener),
        "layout": [
            *(int(stat[each]) for each in before_heap),
            int(heap_end),
            *(int(stat[each]) for each in after_heap),
        ],
        "auxv": procfs.read_bytes(f"{leader.tid}/auxv").hex(),
        "umask": int(status["Umask"], 8),
        "is_subreaper": abi.number_in(is_subreaper.data),
        "no_huge_pages": int(no_huge_pages),
        "no_writable_code": max(no_writable_code, 0),
        "barriers": max(barriers, 0),
        "protection_keys": [key for key, result in zip(_PROTECTION_KEYS, keys, strict=True) if result == 0],
    }


def protection_key_calls(saved: Record) -> list[Call]:
    """Before the mappings. The kernel hands keys out in order."""
    keys = range(1, max(saved["protection_keys"], default=0) + 1)
    calls: list[Call] = [(SYS.pkey_alloc, 0, 0) for _ in keys]
    return calls + [(SYS.pkey_free, key) for key in keys if key not in saved["protection_keys"]]


def deleted_directory() -> int:
    os.mkdir(path := f"{SHARED_DIRECTORY}/{os.urandom(8).hex()}")
    fd = os.open(path, os.O_PATH)
    os.rmdir(path)
    return fd


def restore_calls(saved: Record, opened: Callable[[str | None, int], int]) -> list[Call]:
    """After the mappings, and while the process has the helper's descriptors. `opened` gives one for a path."""
    auxv, program = bytes.fromhex(saved["auxv"]), opened(saved["exe"], os.O_RDONLY)

    def layout(address: int) -> bytes:
        return words(*saved["layout"], address + _MM_MAP_BYTES) + struct.pack("II", len(auxv), program) + auxv

    calls: list[Call] = [(SYS.prctl, PR.SET_MM, _SET_MM_MAP, layout, _MM_MAP_BYTES)]
    if saved["root"] != "/":
        calls += [(SYS.fchdir, opened(saved["root"], os.O_PATH)), (SYS.chroot, b".")]
    calls += [
        (SYS.fchdir, opened(saved["cwd"], os.O_PATH)),
        (SYS.umask, saved["umask"]),
        (SYS.prctl, PR.SET_CHILD_SUBREAPER, saved["is_subreaper"]),
        (SYS.prctl, PR.SET_THP_DISABLE, saved["no_huge_pages"] & 1, saved["no_huge_pages"] & ~1),
    ]
    calls += [(SYS.membarrier, 1 << bit) for bit in range(16) if saved["barriers"] >> bit & 1]
    if saved["no_writable_code"]:
        calls.append((SYS.prctl, PR.SET_MDWE, saved["no_writable_code"]))
    return calls


def limit_calls(saved: Record) -> list[Call]:
    """Last, as a limit may be below what restoring needs. None is raised above the helper's own."""
    calls: list[Call] = []
    for which, limits in enumerate(saved["limits"]):
        _, most = _limit(0, which)
        calls.append((SYS.setrlimit, which, struct.pack("2Q", *(min(each, most) for each in limits))))
    return calls
