"""Users, capabilities and other restrictions. A process comes back with all that it had, or not at all."""

from __future__ import annotations

import os
import struct
from functools import cached_property

from shepherd.sandbox.checkpoint import abi, procfs
from shepherd.sandbox.checkpoint.abi import CLONE, PR, SYS, words
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import MayFail, Tracee
from shepherd.sandbox.helper.linux import CAPABILITY_VERSION
from shepherd.sandbox.helper.seccomp_notify import OWN_CALL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.tracee import Call

_CREDENTIALS = ("Uid", "Gid", "Groups", "CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "NoNewPrivs")
_INHERITED = {
    "Seccomp": "a seccomp filter",
    "Seccomp_filters": "a seccomp filter",
    "Speculation_Store_Bypass": "limits on speculative execution",
    "SpeculationIndirectBranch": "limits on speculative execution",
    "x86_Thread_features": "a shadow stack",
}
"""The lines of /proc/PID/status that a restored process can only inherit, and what a difference means."""
_NAMESPACES = ("user", "mnt", "pid", "pid_for_children", "net", "ipc", "uts", "time_for_children", "cgroup")
_CAPABILITY_HEADER = struct.pack("Ii", CAPABILITY_VERSION, 0)
_NO_SETUID_FIXUP = 1 << 2
_AMBIENT_RAISE = 2
_LANDLOCK_LAYERS, _LANDLOCK_EXECUTE = 16, 1


def status_of(tid: int | str) -> dict[str, str]:
    return procfs.fields(procfs.read(f"{tid}/status"))


def of(status: dict[str, str]) -> dict[str, str]:
    return {name: status[name] for name in _CREDENTIALS}


def _namespaces_of(tid: int | str) -> list[str]:
    return [procfs.link(f"{tid}/ns/{name}") for name in _NAMESPACES]


def _capability_sets(effective: int, permitted: int, inheritable: int) -> bytes:
    sets = effective, permitted, inheritable
    return struct.pack("6I", *(each & 0xFFFFFFFF for each in sets), *(each >> 32 for each in sets))


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


class Helper:
    """The restrictions of this process, which all that it starts have too."""

    def __init__(self) -> None:
        self.status = status_of("self")
        self.bounding = int(self.status["CapBnd"], 16)
        self._own = int(self.status["CapPrm"], 16)

    def check_inherited(self, status: dict[str, str]) -> None:
        for name, meaning in _INHERITED.items():
            if status.get(name) != self.status.get(name):
                raise Refusal(f"it has {meaning} of its own")
        if int(status["CapPrm"], 16) & ~self.bounding:
            raise Refusal("it has a namespace of its own")

    @cached_property
    def _namespaces(self) -> list[str]:
        """Read only when a checkpoint needs them, since a restore changes one."""
        return _namespaces_of("self")

    def check_namespaces(self, tid: int) -> None:
        if _namespaces_of(tid) != self._namespaces:
            raise Refusal("it has a namespace of its own")

    def _use(self, effective: int) -> None:
        abi.call(SYS.capset, _CAPABILITY_HEADER, _capability_sets(effective, self._own, 0))

    def __enter__(self) -> None:
        """Within the block, this process can do no more than a command could."""
        self._use(self.bounding if os.geteuid() == 0 else 0)

    def __exit__(self, *exception: object) -> None:
        self._use(self._own)

    def calls(self, saved: dict[str, str], securebits: int) -> list[Call]:
        """The calls that give a thread, which so far is like this process, the saved credentials."""
        inheritable, permitted, effective, bounding, ambient = (
            int(saved[name], 16) & self.bounding
            for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")
        )
        calls: list[Call] = [
            (SYS.capset, _CAPABILITY_HEADER, _capability_sets(self._own, self._own, inheritable))
        ]
        calls += [(SYS.prctl, PR.CAPBSET_DROP, bit) for bit in _bits(self.bounding & ~bounding)]
        calls += [(SYS.prctl, PR.CAP_AMBIENT, _AMBIENT_RAISE, bit) for bit in _bits(ambient)]
        calls.append((SYS.prctl, PR.SET_SECUREBITS, _NO_SETUID_FIXUP))
        if saved["Groups"] != self.status["Groups"]:
            groups = list(map(int, saved["Groups"].split()))
            calls.append((SYS.setgroups, len(groups), struct.pack(f"{len(groups)}I", *groups)))
        for name, set_ids, set_for_files in (
            ("Gid", SYS.setresgid, SYS.setfsgid),
            ("Uid", SYS.setresuid, SYS.setfsuid),
        ):
            if saved[name] != self.status[name]:
                *ids, for_files = map(int, saved[name].split())
                calls += [(set_ids, *ids), (set_for_files, for_files)]
        calls.append((SYS.prctl, PR.SET_SECUREBITS, securebits))
        calls.append((SYS.capset, _CAPABILITY_HEADER, _capability_sets(effective, permitted, inheritable)))
        if saved["NoNewPrivs"] == "1":
            calls.append((SYS.prctl, PR.SET_NO_NEW_PRIVS, 1))
        return calls

    def verify(self, tid: int, saved: dict[str, str]) -> None:
        if of(status_of(tid)) != saved:
            raise Refusal("this sandbox cannot give it the same user and capabilities")


def check_landlock(thread: Tracee) -> None:
    """Landlock cannot be seen from outside. But its domains nest only so deep, so a throwaway thread counts them."""
    probe = thread.clone(CLONE.VM | CLONE.SIGHAND | CLONE.THREAD, 0)
    try:
        create = MayFail((SYS.landlock_create_ruleset, words(_LANDLOCK_EXECUTE), 8))
        _, ruleset = probe.run([(SYS.prctl, PR.SET_NO_NEW_PRIVS, 1), create])
        results = probe.run(
            [MayFail((SYS.landlock_restrict_self, ruleset, 0, 0, 0, 0, OWN_CALL))] * _LANDLOCK_LAYERS
        )
    finally:
        probe.exit(SYS.exit, 0)
    if ruleset >= 0 and results[-1] < 0:
        raise Refusal("it has Landlock rules of its own")
