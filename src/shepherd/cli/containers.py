"""Recognising a container, and which of the flags that the overlay backend needs it was started without."""

from __future__ import annotations

import os
from pathlib import Path


def engine() -> str | None:
    """The kind of container that this process is in, if any."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    if os.path.exists("/run/.containerenv") or os.environ.get("container") == "podman":  # noqa: SIM112
        return "Podman"
    return "Docker" if os.path.exists("/.dockerenv") else None


def _proc(name: str) -> str:
    try:
        return Path("/proc/self", name).read_text(errors="replace")
    except OSError:
        return ""


def _mounts() -> dict[str, str]:
    """The type of the filesystem at each mount point."""
    rows = (line.split() for line in _proc("mounts").splitlines())
    return {place: kind for _, place, kind, *_ in rows}


def missing_flags(engine: str, cache: str) -> list[str]:
    """`cache` is a directory at or above the one in which overlays are made."""
    flags, mounts = [], _mounts()
    if "Seccomp:\t2" in _proc("status"):  # The engine's filter refuses user namespaces.
        flags.append("--security-opt seccomp=unconfined")
    if any(place.startswith("/proc/") and kind != "binfmt_misc" for place, kind in mounts.items()):
        # The kernel mounts no new /proc where parts of the old one are covered.
        flags.append(f"--security-opt {'unmask=ALL' if engine == 'Podman' else 'systempaths=unconfined'}")
    if "(enforce)" in _proc("attr/current"):
        flags.append("--security-opt apparmor=unconfined")
    nearest = next(
        str(place) for place in (Path(cache), *Path(cache).parents) if str(place) in {*mounts, "/"}
    )
    if "overlay" in mounts.get(nearest, ""):
        flags.append(f"-v shepherd:{cache}")
    return flags
