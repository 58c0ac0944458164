"""Choosing a backend."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from shepherd.errors import InvalidValue, SandboxUnavailable, ShepherdError
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.protocol import Backend, Job
from shepherd.trace.commits import Commit
from shepherd.trace.images import Account, Settings, settings_of
from shepherd.trace.layout import Path, prefix_of

_log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from shepherd.sandbox.overlay.backend import HostBackend
    from shepherd.sandbox.overlay.first_layer import FirstLayer
    from shepherd.sandbox.overlay.ownership import Ownership

NAMES = ("auto", "overlay", "portable")
_ANY_JOB = Job("", None)


def chosen(backend: str, network: object) -> str:
    """The name of the backend to use, checked. SHEPHERD_BACKEND stands in for "auto"."""
    name = backend
    if name == "auto":
        name = os.environ.get("SHEPHERD_BACKEND") or "auto"
    if name not in NAMES:
        raise InvalidValue(f"There is no backend {name!r}.", hint=f"Use one of: {', '.join(NAMES)}.")
    if not isinstance(network, bool) and network != "host":
        raise InvalidValue(f"network cannot be {network!r}.", hint='Use False, True or "host".')
    return name


class Backends:
    """A session's backends: for the host's system and for images, with and without the network. Each starts once."""

    def __init__(self, name: str, config: BackendConfig) -> None:
        self._name = name
        self._config = config
        self._starting = asyncio.Lock()
        self._ready: dict[object, Backend] = {}
        self._layout_of = lru_cache(maxsize=256)(self._read_layout)
        self._latest: dict[bool, Backend] = {}
        self._prestarted: HostBackend | None = None
        self._ownership: Ownership | None = None

    def _read_layout(self, snapshot: bytes) -> tuple[Settings | None, Path]:
        trees = self._config.store.graph.trees
        return settings_of(trees, trees.root(snapshot)), prefix_of(trees, trees.root(snapshot))

    def launch(self) -> None:
        """Have the helper for the host's system get ready while the caller does other work."""
        if self._prestarted is None and not self._ready:
            self._prestarted = self._overlay(self._config)

    def first_layer(self) -> FirstLayer | None:
        """What writes the files for the backend that `launch` began to start, while they are imported."""
        return self._prestarted.first_layer() if self._prestarted else None

    async def get(
        self,
        snapshot: bytes = b"",
        job: Job = _ANY_JOB,
        *,
        offline: bool = False,
        allow: tuple[str, ...] | None = None,
    ) -> Backend:
        """The backend that runs this job on this snapshot, once it is known to work.

        `allow` has a branch's own allowed hosts, in place of the session's.
        """
        image, prefix = self._layout_of(snapshot)
        single_user = None
        if image is not None and (await self._owners()).flat:
            account = job.account or image.account
            single_user = Account(account.uid, account.gid)
        network = False if offline else self._config.network
        allow = self._config.allow if allow is None else allow
        allow = () if offline or network else allow
        block_egress = job.block_egress and (bool(network) or self._name == "portable")
        expose = job.expose
        key = (image is None, single_user, network, allow, block_egress, expose, prefix)
        if key not in self._ready:
            async with self._starting:
                if key not in self._ready:
                    config = self._config
                    config.store.graph.database.check_in_place()
                    if (network, allow, block_egress, expose, prefix) != (
                        config.network,
                        config.allow,
                        False,
                        (),
                        (),
                    ):
                        config = replace(
                            config,
                            network=network,
                            allow=allow,
                            block_egress=block_egress,
                            expose=expose,
                            prefix=prefix,
                        )
                    started = time.monotonic()
                    backend = await (
                        self._for_images(config, single_user) if image else self._for_host(config)
                    )
                    self._ready[key] = backend
                    _log.debug(
                        "Started the backend %s with network=%r in %.1f ms.",
                        type(backend).__name__,
                        network,
                        (time.monotonic() - started) * 1000,
                    )
        self._latest[image is None] = self._ready[key]
        return self._ready[key]

    def anticipate(self, commit: Commit) -> None:
        """As `Backend.anticipate`, for the backend of that kind which was last used. It is only a hint."""
        with suppress(ShepherdError, OSError):
            if backend := self._latest.get(self._layout_of(commit.snapshot)[0] is None):
                backend.anticipate(commit.state)

    async def _owners(self) -> Ownership:
        if self._ownership is None:
            if self._name == "portable" or not sys.platform.startswith("linux"):
                raise SandboxUnavailable(
                    "Images need the overlay backend, on Linux.", hint="Choose that, or use no image."
                )
            from shepherd.sandbox.overlay.ownership import ownership

            async with self._starting:
                self._ownership = self._ownership or await ownership(self._config.warn)
        return self._ownership

    async def _for_images(self, config: BackendConfig, single_user: Account | None) -> Backend:
        from shepherd.sandbox.overlay.image import ImageBackend

        assert self._ownership is not None
        return await _started(ImageBackend(config, self._ownership, single_user))

    def _overlay(self, config: BackendConfig) -> HostBackend | None:
        if self._name == "portable" or not sys.platform.startswith("linux"):
            return None
        from shepherd.sandbox.overlay.backend import HostBackend

        return HostBackend(config)

    async def _for_host(self, config: BackendConfig) -> Backend:
        overlay_error = SandboxUnavailable("Overlays need Linux.")
        overlay: HostBackend | None = None
        if config is self._config:
            overlay, self._prestarted = self._prestarted, None
        overlay = overlay or self._overlay(config)
        if overlay is not None:
            try:
                return await _started(overlay)
            except SandboxUnavailable as error:
                overlay_error = error
        if self._name == "overlay":
            raise overlay_error
        from shepherd.sandbox.portable.backend import PortableBackend

        portable = PortableBackend(config)
        if self._name == "auto" and not portable.confined:
            raise SandboxUnavailable(
                f"{overlay_error} Nor is there Landlock to fall back on.",
                hint="To let commands run unconfined, with all your "
                'rights, choose backend="portable" (--backend portable, or SHEPHERD_BACKEND=portable).',
            )
        try:
            await portable.start()
        except SandboxUnavailable as error:
            if self._name != "auto":
                raise
            raise SandboxUnavailable(f"{overlay_error} {error.cause}", hint=error.hint) from None
        if self._name == "auto":
            config.warn(f"{overlay_error}\nFalling back on the portable backend. {portable.limitations()}")
        elif not portable.confined:
            config.warn(portable.limitations())
        return portable

    async def close(self) -> None:
        async with AsyncExitStack() as exits:
            for backend in filter(None, (self._prestarted, *self._ready.values())):
                exits.push_async_callback(backend.close)
            self._prestarted, self._ready, self._latest = None, {}, {}


async def _started(backend: Backend) -> Backend:
    try:
        await backend.start()
    except BaseException:
        await backend.close()
        raise
    return backend
