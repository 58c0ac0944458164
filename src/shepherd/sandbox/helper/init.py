"""Process 1 of an overlay sandbox: it mounts a snapshot's layers, and when it exits the kernel kills the rest."""

from __future__ import annotations

import os

from shepherd.sandbox.checkpoint.keeper import Keeper, Keeping
from shepherd.sandbox.helper import failure, linux, processes, renames, rootfs, views, watcher, wire
from shepherd.sandbox.helper.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.restorer import Outcome
    from shepherd.sandbox.helper.messages import Changes, Mount, Request, Run, ZygotePlan
    from shepherd.sandbox.helper.processes import Process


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
        view.prepare()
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
        for_keeper = self.keeper.intercepted() if self.keeper else {}

        def set_up_ring(pid: int, number: int, arguments: list[int]) -> int | None:
            refusal = for_keeper[number](pid, number, arguments) if number in for_keeper else None
            if refusal is None:  # A ring can make hard links unseen.
                self._can_watch = False
            return refusal

        intercepted = {
            **for_keeper,
            **dict.fromkeys(renames.CALLS, prepare),
            **dict.fromkeys(watcher.LINK_CALLS, lambda *_: self.lose_track()),
            linux.CALLS["io_uring_setup"]: set_up_ring,
        }
        super().__init__(channel, plan["supervisor"], intercepted)
        self._watcher: watcher.Watcher | None = None
        self._can_watch = watcher.IS_AVAILABLE
        self._view = view
        self._unused: Mount | None = None
        """What has been mounted ahead of the first command."""
        self._parked, self._writable_proc = keeping.parked, writable_proc

    def _mount(self, mount: Mount) -> None:
        if mount != self._unused:
            self._unused = None
            if isinstance(self._view, views.ImageView):  # Its shell is one of the files.
                self.dismiss_standby()
            self._view.mount(mount["layers"], mount["project"], mount["excluded_paths"])
            self._unused = mount

    def before(self, request: Run) -> Outcome | None:
        if request["mount"] is not None:
            self._mount(request["mount"])
        self._unused = None
        parked, self._parked = self._parked, None
        if parked is None or self.keeper is None:
            return None
        try:
            return self.keeper.restore(parked, self._writable_proc, request["changed"])
        finally:
            os.close(self._writable_proc)

    def _handle_message(self, message: Request) -> None:
        if message["op"] == "unmount":
            self.dismiss_standby()
            self._view.unmount()
            wire.send(self._channel, {"op": "ready"})
        elif message["op"] == "standby" and message["mount"] is not None:
            try:
                self._mount(message["mount"])
            except OSError:  # The command reports this, if it needs the same files.
                return
            self.stand_by(message["launch"])
        elif message["op"] == "watch":
            self._watch()
        else:
            super()._handle_message(message)

    def _watch(self) -> None:
        if self._can_watch and self._watcher is None:
            try:
                self._watcher = watcher.Watcher(self._view.upper)
                self._watcher.take()
            except (OSError, RecursionError):
                self._can_watch = False

    def lose_track(self) -> None:
        if self._watcher is not None:
            self._watcher.lose_track()

    def changes(self, stopped: list[Process]) -> Changes | None:
        if self._watcher is not None:
            if stopped and self._can_watch and (paths := processes.writable_files(stopped)) is not None:
                try:
                    return self._watcher.take(filter(None, map(self._view.locate, paths)))
                except (OSError, RecursionError):
                    self._can_watch = False
            self._watcher.close()
            self._watcher = None
        return None if os.listdir(self._view.upper) else {}
