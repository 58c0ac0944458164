"""The long-lived helper: builds the root once, then forks a sandbox for each socket that it is handed.

It is process 1 of a PID namespace that holds all the sandboxes, so when it ends they all do, and their mounts
with them. The zygote ends when its owner closes the control socket or dies.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import gc
import os
import select
import sys

from shepherd.sandbox.checkpoint import keeper
from shepherd.sandbox.helper import failure, ids, init, linux, rootfs, seccomp_notify, views, wire
from shepherd.sandbox.helper.failure import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import ForkHolder, ForkSandbox, IdMap, ZygotePlan

CONTROL_FD = 0


def main() -> None:
    try:
        if not linux.CALLS:
            raise OSError(errno.ENOSYS, "only x86_64 and aarch64 are supported", os.uname().machine)
        owner = linux.watch_process(os.getppid())
        plan: ZygotePlan = wire.receive(CONTROL_FD)
        seccomp_notify.check_available()
        linux.pass_on_capabilities(False)
        linux.unshare(linux.NEWNS | linux.NEWPID)
        if child := os.fork():
            os.close(CONTROL_FD)
            os.waitpid(child, 0)
            return
        umask = os.umask(0o022)
        rootfs.build(plan)
        probe = views.View(plan, "probe")
        probe.mount([], "", [])
        probe.clear()
        os.umask(umask)
        linux.restrict_children(set_id=plan["image"])
        if plan["image"]:
            _prepare_for_images(plan["ids"])
        keeping = keeper.Keeping(plan["checkpoint_limit"])
        wire.send(CONTROL_FD, {"op": "ready"})
        _serve(plan, owner, keeping)
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        wire.send(CONTROL_FD, failure.report(error))
    finally:
        os._exit(0)


def _prepare_for_images(mapping: IdMap | None) -> None:
    sys.meta_path.clear()  # The root will be the commands' to write, so no code may ever be loaded from it.
    if mapping and "only" in mapping:
        ids.ignore_id_changes()
    else:
        os.setgroups([])


def _serve(plan: ZygotePlan, owner: int, keeping: keeper.Keeping) -> None:
    control = _socket.socket(fileno=CONTROL_FD)
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    # Process 1 ignores the signals that it has no handler for, so this keeps commands from interrupting it.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    gc.freeze()  # A collection in a child would touch, and so copy, every page that it shares.
    while owner not in select.select([CONTROL_FD, owner], [], [])[0]:
        request: ForkSandbox | ForkHolder
        request, channel = wire.receive_with_fd(control)
        try:
            if request["op"] == "fork_holder":
                if os.fork() == 0:  # The holder goes on with this loop, for its own socket.
                    os.dup2(channel, CONTROL_FD)
                    _hold(keeping, request["checkpoint"])
                os.close(channel)
                continue
            linux.unshare(linux.NEWPID)
            if os.fork() == 0:
                try:
                    os.dup2(os.open("/dev/null", os.O_RDONLY), CONTROL_FD)
                    os.close(owner)
                    os.close(own_pids)
                    init.main(channel, plan, request["name"], keeping)
                finally:
                    os._exit(0)
        except OSError as error:
            wire.send(
                channel, failure.report(StepError("new_process", error.errno, error.strerror, "new process"))
            )
        linux.setns(own_pids)
        os.close(channel)


def _hold(keeping: keeper.Keeping, checkpoint: str) -> None:
    problem = keeping.load(checkpoint)
    gc.freeze()
    try:
        wire.send(CONTROL_FD, {"op": "loaded", "problem": problem})
    finally:
        if problem:
            os._exit(0)
