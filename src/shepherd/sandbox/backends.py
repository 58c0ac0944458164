"""Choosing a backend."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from shepherd.errors import SandboxUnavailable, ShepherdError
from shepherd.sandbox.protocol import Backend
from shepherd.sandbox.shell import Shell
from shepherd.trace.cache import Cache
from shepherd.trace.scan import Progress
from shepherd.trace.store import Store


def check_backend(backend: str, network: object) -> None:
    if backend not in ("auto", "overlay"):
        raise ShepherdError(f'There is no backend {backend!r}. Use "auto" or "overlay".')
    if network is True:
        raise ShepherdError('This release has no filtered network. Use network="host" to share the host\'s.')
    if network not in (False, "host"):
        raise ShepherdError(f'network cannot be {network!r}. Use False or "host".')
    if not sys.platform.startswith("linux"):
        raise SandboxUnavailable("The sandbox needs Linux's overlays and namespaces. Use a Linux host or VM.")


def make_backend(
    store: Store, cache: Cache, secrets: Mapping[str, str], network: object, progress: Progress
) -> Backend:
    from shepherd.sandbox.overlay.backend import OverlayBackend

    return OverlayBackend(store, cache, Shell(store.graph.layout, secrets), network == "host", progress)
