"""Process 1 of an overlay sandbox: it mounts a snapshot's layers, and when it exits the kernel kills the rest."""

from __future__ import annotations

import os

from shepherd.sandbox.checkpoint.keeper import Keeper, Keeping
from shepherd.sandbox.helper import failure, linux, renames, rootfs, views, wire
from shepherd.sandbox.helper.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.restorer import Outcome
    from shepherd.sandbox.helper.messages import Run, ZygotePlan


def main(channel: int, plan: ZygotePlan, name: str, keeping: Keeping) -> None:
    assert os.getpid() == 1, "it signals every process that it can see, so it needs its own PID namespace"
    config = plan["supervisor"]
    try:
        own_network = config["network"] != "host"
        linux.unshare(linux.NEWNS | linux.NEWIPC | linux.NEWUTS | (linux.NEWNET if own_network else 0))
        writable_proc = rootfs.mount_private_parts(config["limits"], keep_writable=keeping.parked is not None)
        if own_network:
            linux.bring_up_loopback()
        if config["network"] is True:
            wire.send(channel, {"op": "ready"})
        view = (views.ImageView if plan["image"] else views.View)(plan, name)
        _Init(channel, plan, view, keeping, writable_proc).serve()
        view.clear()
    except OSError as error:
        wire.send(channel, failure.report(error))


class _Init(Supervisor):
    def __init__(
        self, channel: int, plan: ZygotePlan, view: views.View, keeping: Keeping, writable_proc: int
    ) -> None:
        def prepare(pid: int, number: int, arguments: list[int]) -> None:
            renames.prepare(pid, number, arguments, view.device)

        self.unkept = keeping.obstacle
        self.keeper = None if keeping.obstacle else Keeper(keeping, self.note_exit)
        intercepted = dict.fromkeys(renames.CALLS, prepare) | (
            self.keeper.intercepted() if self.keeper else {}
        )
        super().__init__(channel, plan["supervisor"], intercepted)
        self._view = view
        self._parked, self._writable_proc = keeping.parked, writable_proc

    def before(self, request: Run) -> Outcome | None:
        mount = request["mount"]
        if mount is not None:
            self._view.mount(mount["layers"], mount["project"], mount["excluded_paths"])
        parked, self._parked = self._parked, None
        if parked is None or self.keeper is None:
            return None
        try:
            return self.keeper.restore(parked, self._writable_proc, request["changed"])
        finally:
            os.close(self._writable_proc)

    def after(self, *, busy: bool) -> bool:
        changed = self._view.changed()
        if changed and not busy:
            self._view.unmount()
        return changed
