"""Choosing a backend."""

from __future__ import annotations

import asyncio
import os
import sys

from shepherd.errors import InvalidValue, SandboxUnavailable
from shepherd.sandbox.protocol import Backend
from shepherd.sandbox.setting import Setting

NAMES = ("auto", "overlay", "portable")


def chosen(backend: str, network: object) -> str:
    """The name of the backend to use, checked. SHEPHERD_BACKEND stands in for "auto"."""
    name = os.environ.get("SHEPHERD_BACKEND") or backend if backend == "auto" else backend
    if name not in NAMES:
        raise InvalidValue(f"There is no backend {name!r}. Use one of: {', '.join(NAMES)}.")
    if not isinstance(network, bool) and network != "host":
        raise InvalidValue(f'network cannot be {network!r}. Use False, True or "host".')
    return name


class Choice:
    """Making one launches the overlay helper, which gets ready while the caller does other work."""

    def __init__(self, name: str, setting: Setting) -> None:
        self._name = name
        self._setting = setting
        self._starting = asyncio.Lock()
        self._ready = False
        self._backend: Backend | None = None
        if name != "portable" and sys.platform.startswith("linux"):
            from shepherd.sandbox.overlay.backend import OverlayBackend

            self._backend = OverlayBackend(setting)

    async def get(self) -> Backend:
        """The backend, once it is known to work."""
        if not self._ready:
            async with self._starting:
                if not self._ready:
                    await self._start()
        assert self._backend is not None
        return self._backend

    async def _start(self) -> None:
        obstacle = SandboxUnavailable("Overlays need Linux.")
        if self._backend is not None:
            try:
                await self._backend.start()
                self._ready = True
                return
            except SandboxUnavailable as error:
                obstacle = error
                await self.close()
        if self._name == "overlay":
            raise obstacle
        from shepherd.sandbox.portable.backend import PortableBackend

        portable = PortableBackend(self._setting)
        if self._name == "auto" and not portable.confined:
            raise SandboxUnavailable(
                f"{obstacle} Nor is there Landlock to fall back on. To let commands run unconfined, with all your "
                'rights, choose backend="portable" (--backend portable, or SHEPHERD_BACKEND=portable).'
            )
        try:
            await portable.start()
        except SandboxUnavailable as error:
            raise SandboxUnavailable(f"{obstacle} {error}") if self._name == "auto" else error from None
        if self._name == "auto":
            self._setting.warn(f"{obstacle}\nFalling back on the portable backend. {portable.losses()}")
        elif not portable.confined:
            self._setting.warn(portable.losses())
        self._backend, self._ready = portable, True

    async def close(self) -> None:
        backend, self._backend, self._ready = self._backend, None, False
        if backend is not None:
            await backend.close()
