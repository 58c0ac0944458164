"""User and group ids inside a sandbox."""

from __future__ import annotations

import errno
import os
import sys

from shepherd.sandbox.helper import failure, linux, seccomp, wire
from shepherd.sandbox.helper.failure import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.helper.messages import IdMap, IdsPlan


def main() -> None:
    """Enter the plan's user namespace, and either report that or become the zygote."""
    try:
        plan: IdsPlan = wire.receive(0)
        enter_user_namespace(plan["ids"])
        if plan["then"]:
            # A process that is not dumpable can be traced only from the namespace in which its program was started.
            # Restored processes are clones of the zygote, so the zygote has to be started in this one.
            linux.pass_on_capabilities(True)
            os.execv(sys.executable, [*sys.orig_argv[:-1], plan["then"]])
        wire.send(0, {"op": "ready"})
    except OSError as error:
        wire.send(0, failure.report(error))


def enter_user_namespace(ids: IdMap | None) -> None:
    uid, gid = os.geteuid(), os.getegid()
    if ids and "commands" in ids:
        _mapped_from_outside(lambda pid: _run(ids["commands"], pid))
    elif ids or uid != 0:
        inner_uid, inner_gid = ids["only"] if ids else (uid, gid)
        linux.unshare(linux.NEWUSER, "user namespace")
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{inner_uid} {uid} 1")
        _write("/proc/self/gid_map", f"{inner_gid} {gid} 1")
    else:
        _mapped_from_outside(_map_all)


def _mapped_from_outside(write_maps: Callable[[int], None]) -> None:
    """More than one id can be mapped only by a process that is left outside."""
    wait, go = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        try:
            os.close(go)
            os.read(wait, 1)
            write_maps(os.getppid())
            os._exit(0)
        finally:
            os._exit(1)
    try:
        linux.unshare(linux.NEWUSER, "user namespace")
    finally:
        os.close(go)
        os.close(wait)
    if os.waitpid(mapper, 0)[1]:
        raise StepError("new_namespace", errno.EPERM, "the id map was refused", "user namespace")


def _map_all(pid: int) -> None:
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}", "rb") as file:
            ranges = [[int(word) for word in line.split()] for line in file]
        _write(f"/proc/{pid}/{name}", "".join(f"{id} {id} {n}\n" for id, _, n in ranges))


def _run(commands: list[list[str]], pid: int) -> None:
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    for program, *words in commands:
        child = os.posix_spawn(program, [program, str(pid), *words], {}, file_actions=quiet)
        _, status = os.waitpid(child, 0)
        if status:
            os._exit(1)


def _write(path: str, text: str) -> None:
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(text.encode())
    except OSError as error:
        raise StepError("new_namespace", error.errno, error.strerror, "user namespace") from error


def ignore_id_changes() -> None:
    """Where there is one id, have every call that would change an owner or a user do nothing, and succeed."""
    seccomp.add_filter(
        [
            seccomp.load(seccomp.ARCHITECTURE),
            seccomp.jump_unless_equal(linux.CALLS["audit_arch"], "allow"),
            seccomp.load(seccomp.CALL_NUMBER),
            *(seccomp.jump_if_equal(number, "skip") for number in linux.ID_CALLS),
            "allow",
            seccomp.finish(seccomp.ALLOW),
            "skip",
            seccomp.finish(
                seccomp.ERRNO | 0
            ),  # With error number 0, the call is skipped and seems to succeed.
        ]
    )
