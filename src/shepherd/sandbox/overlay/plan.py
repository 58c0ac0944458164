"""Turning the layout and the host's view into instructions for the helper, and its errors into advice."""

from __future__ import annotations

import errno
import os
from typing import Any

from shepherd.errors import SandboxUnavailable, ShepherdError, StorageError
from shepherd.sandbox import hostview
from shepherd.sandbox.shell import GIT_CONFIG
from shepherd.trace.layout import HOME, PROJECT, TMP, Layout, is_within

# The user's own Git configuration may hold credentials, so a sandbox gets an identity of its own.
_GIT_DEFAULTS = b"""[user]
name = Shepherd
email = shepherd@localhost
[safe]
directory = *
[include]
path = /etc/gitconfig
"""


def make_plan(layout: Layout, store: str, cache: str, scratch: str, host_network: bool) -> dict[str, Any]:
    """Also creates the skeleton: the lowest layer, which holds the mount points that lie inside the branch."""
    if any(is_within(path, layout.project) for path in ("/usr", "/etc", "/dev", "/proc", "/run")):
        raise ShepherdError(f"{layout.project} holds the system itself. Give the directory of a project.")
    skeleton = os.path.join(cache, scratch, "skeleton")
    for part in (PROJECT, TMP, HOME):
        os.makedirs(os.path.join(skeleton, part.decode()))
    sources = {place: f"view/{part.decode()}" for place, part in layout.places.items()}
    exposed: list[tuple[str, str | None]] = []
    links = {}
    for path in hostview.exposed(layout):
        if any(is_within(path, place) for place in layout.places):
            sources[path] = f"host/{len(exposed)}"
            exposed.append((path, sources[path]))
        elif os.path.islink(path):
            links[path] = os.path.realpath(path)
        else:
            exposed.append((path, None))
    if host_network and not is_within(resolver := os.path.realpath("/etc/resolv.conf"), "/etc"):
        exposed.append((resolver, None))
    binds = []
    for target in sorted(sources):
        outer = max((place for place in sources if is_within(os.path.dirname(target), place)), default=None)
        if outer in layout.places:
            os.makedirs(
                os.path.join(skeleton, layout.places[outer].decode(), os.path.relpath(target, outer)),
                exist_ok=True,
            )
        binds.append((sources[target], target, outer is None))
    return {
        "cache": cache,
        "scratch": scratch,
        "exposed": exposed,
        "hidden": hostview.hidden(store),
        "directories": [target for _, target, outermost in binds if outermost],
        "links": {**links, "/var/tmp": "/tmp", "/var/run": "/run"},
        "files": {GIT_CONFIG: _GIT_DEFAULTS},
        "binds": binds,
        "host_network": host_network,
    }


def explain(code: int, reason: str, attempt: str | None) -> ShepherdError:
    """The error for a failed step of the helper, with the likely remedy."""
    attempt = attempt or "system call"
    if code in (errno.ENOSPC, errno.EDQUOT) and attempt not in ("user namespace", "unshare", "new process"):
        return StorageError(
            f"The sandbox could not be set up: {reason}. Free some space on the store's disk."
        )
    if attempt in ("user namespace", "unshare") or code in (errno.EPERM, errno.EACCES):
        remedy = (
            "This host denies or restricts user namespaces. On Ubuntu 24.04 and later, run "
            "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; elsewhere raise "
            "`user.max_user_namespaces`; in Docker, pass `--security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
        )
    elif code == errno.ENODEV:
        remedy = "The kernel has no overlayfs. Run `sudo modprobe overlay`."
    elif attempt.startswith("mount overlay"):
        remedy = (
            "Overlays need Linux 5.12 or later and a store on a local filesystem, not NFS or another overlay. "
            "Set SHEPHERD_STORE to a directory on ext4, XFS or Btrfs."
        )
    else:
        remedy = "Shepherd needs Linux 5.12 or later; `shepherd doctor` checks this host."
    return SandboxUnavailable(f"The sandbox cannot start ({attempt}: {reason}). {remedy}")
