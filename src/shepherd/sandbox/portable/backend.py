"""Handing out directories from a pool, each with a confined helper."""

from __future__ import annotations

import logging
import os
import sys
from functools import partial

from shepherd.errors import SandboxUnavailable, StorageError
from shepherd.git.sandbox_config import CONFIG_FILE
from shepherd.sandbox import hostview
from shepherd.sandbox.capture import Captured
from shepherd.sandbox.channel import Channel, Helper
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import Changes, Mount, ReaperPlan
from shepherd.sandbox.interpreter import start_helper
from shepherd.sandbox.portable import denials
from shepherd.sandbox.portable.slots import Pool, Slot
from shepherd.sandbox.protocol import BaseCandidates, Job
from shepherd.sandbox.shell import Shell, host_shell
from shepherd.sandbox.supervised import SupervisedSandbox
from shepherd.sandbox.threads import in_thread
from shepherd.trace.causes import remedy
from shepherd.trace.commits import State
from shepherd.trace.layout import is_within

_log = logging.getLogger(__name__)

_SPARE_HELPERS = 4
_LANDLOCK_SCOPES_SIGNALS = 6
"""The version of Landlock from which commands cannot signal the user's other processes."""
_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]


def landlock_version() -> int:
    """The version of the kernel's Landlock, or zero if it has none that is new enough."""
    if not sys.platform.startswith("linux"):
        return 0
    from shepherd.sandbox.helper import landlock

    version = landlock.version()
    return version if version >= landlock.LEAST_VERSION else 0


class Lease:
    """A slot and the helper that is confined to it. `grants` is what else that helper was allowed."""

    def __init__(self, slot: Slot, helper: Helper, shell: Shell, grants: object) -> None:
        self.slot, self.helper, self.shell, self.grants = slot, helper, shell, grants


class PortableBackend:
    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self._landlock = landlock_version()
        self.confined = bool(self._landlock)
        self._pool = Pool(config.store.graph.trees, config.cache.path, config.cache.scratch)
        self._view = hostview.HostView(config.layout, config.expose, config.warn)
        self._settings = os.path.join(
            config.cache.path, config.cache.scratch, f"settings-{os.urandom(3).hex()}"
        )
        self._idle: list[Lease] = []

    def limitations(self) -> str:
        moved = (
            "The project appears at another path in each scope, and a fork costs what its files differ by."
        )
        if not self.confined:
            return f"Commands are NOT confined: they can read and change all that you can, and use the network. {moved}"
        network = (
            "Sockets are the host's" if self.config.network else "No socket can be opened, even on loopback"
        )
        signals = "see" if self._landlock >= _LANDLOCK_SCOPES_SIGNALS else "see and signal"
        return (
            f"{moved} The temporary directory is $TMPDIR, not /tmp. {network}. Landlock keeps the content of your "
            f"other files from commands, but they can change the modes and times of those, "
            f"and {signals} your processes."
        )

    async def start(self) -> None:
        if self.config.network is True:
            raise SandboxUnavailable(
                "The portable backend cannot filter the network.",
                hint='Share it whole with network="host" (--host-network).',
            )
        if self.config.allow:
            raise SandboxUnavailable(
                f"The portable backend cannot keep commands to the allowed hosts ({', '.join(self.config.allow)}).",
                hint='Use the overlay backend, or share the whole network with network="host" (--host-network).',
            )
        files = {f"{self._settings}/{place}": text for place, text in self._view.settings.home_files.items()}
        for path, text in (files | self.config.git_files(self._settings, self._view.paths)).items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.write(text)

    async def prepare(self, snapshot: bytes, base_candidates: BaseCandidates) -> None:
        await self.give_back(await self.take(snapshot, terminal=False), clean=True)

    def anticipate(self, state: State) -> None:
        """Updating a directory costs too much to do on a guess."""

    def sandbox(self) -> PortableSandbox:
        return PortableSandbox(self)

    async def take(self, snapshot: bytes, *, terminal: bool) -> Lease:
        shown = self.config.excluded_paths(snapshot)
        grants = (shown, terminal)
        fitting = [lease for lease in self._idle if lease.grants == grants]
        if fitting:
            lease = next((lease for lease in fitting if lease.slot.snapshot == snapshot), fitting[-1])
            self._idle.remove(lease)
        else:
            _log.debug("No spare sandbox was ready, so the command waits for a new helper process.")
            lease = self._new_lease(self._pool.take(), shown, terminal)
        project, inside = self.config.store.graph.layout.project, os.fsdecode(b"/".join(self.config.prefix))
        links = {os.path.join("project", inside, path): os.path.join(project, path) for path in shown}
        try:
            await in_thread(lambda progress: lease.slot.show(snapshot, links, progress), self.config.progress)
        except BaseException as error:
            await self.give_back(lease, clean=False)
            if isinstance(error, OSError):
                raise StorageError(
                    f"Cannot write files in {lease.slot.path}: {error}.", hint=remedy(error)
                ) from error
            raise
        return lease

    def _new_lease(self, slot: Slot, shown: list[str], terminal: bool) -> Lease:
        config, layout = self.config, self.config.layout
        places = {place: os.path.join(slot.path, part.decode()) for place, part in layout.places.items()}
        system = [path for path in self._view.paths if not is_within(path, layout.project)]
        real = [os.path.join(config.store.graph.layout.project, path) for path in shown]
        supervisor = config.for_supervisor()
        if not self.confined:
            supervisor["network"] = "host"
        if not sys.platform.startswith("linux"):
            supervisor["block_egress"] = False
        plan: ReaperPlan = {
            "op": "start_reaper",
            "supervisor": supervisor,
            "confined": self.confined,
            "readable": [
                *system,
                *real,
                self._settings,
                "/proc",
                "/sys" if config.devices else "/sys/devices/system",
                "/etc/resolv.conf",
            ],
            "writable": [
                *slot.parts,
                *_DEVICES,
                *config.devices,
                *(["/dev/ptmx", "/dev/pts"] if terminal else []),
            ],
            "hidden": [
                *(
                    path
                    for path in (
                        *self._view.hidden(config.store.location.private),
                        *self._view.settings.replacements,
                    )
                    if not is_within(path, layout.project)
                ),
                layout.project,
            ],
        }
        copies = {CONFIG_FILE: "GIT_CONFIG_SYSTEM", **self._view.settings.variables}
        shell = host_shell(
            config,
            {**places, **{path: path for path in (*system, *self._view.links)}},
            {variable: f"{self._settings}/{name}" for name, variable in copies.items()},
        )
        return Lease(slot, Helper(partial(start_helper, "reaper"), plan), shell, (shown, terminal))

    async def give_back(self, lease: Lease, *, clean: bool) -> None:
        if clean:
            self._idle.append(lease)
            if len(self._idle) <= _SPARE_HELPERS:
                return
            lease = self._idle.pop(0)
        else:
            lease.slot.snapshot = None
        try:
            await lease.helper.close()
        finally:
            self._pool.give_back(lease.slot)

    async def close(self) -> None:
        while self._idle:
            lease = self._idle.pop()
            await lease.helper.close()
            self._pool.give_back(lease.slot)
        await in_thread(lambda _: self._pool.close())


class PortableSandbox(SupervisedSandbox):
    def __init__(self, backend: PortableBackend) -> None:
        super().__init__(backend.config)
        self._backend = backend
        self._lease: Lease | None = None

    async def _enter(
        self, snapshot: bytes, base_candidates: BaseCandidates, job: Job
    ) -> tuple[Channel, Shell, Mount | None]:
        if self._lease is None:
            self._lease = await self._backend.take(snapshot, terminal=bool(job.console and job.console.size))
        self.top = self._lease.slot.path
        return self._lease.helper.channel, self._lease.shell, None

    def _explanation(self, stderr: bytes) -> bytes:
        return denials.explanation(stderr) if self._backend.confined else b""

    def _has_own_loopback(self) -> bool:
        if self._backend.confined and not self.config.network:
            raise SandboxUnavailable(
                "A wrapped agent needs a socket to reach the gateway, and the portable backend allows none while the "
                "network is off.",
                hint='Use the overlay backend, or share the network with network="host" (--host-network).',
            )
        return False

    async def _capture(self, mapped: list[str] | None, changes: Changes | None) -> Captured:
        assert self._lease is not None
        slot = self._lease.slot
        return await in_thread(lambda progress: slot.capture(progress, mapped))

    async def _leave(self, *, clean: bool) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            await self._backend.give_back(lease, clean=clean)
