"""Which of the host's paths a sandbox may read. All else on the host is out of its reach."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from glob import glob

from shepherd.trace.layout import Layout, is_within

SYSTEM = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix",
    "/gnu",
    "/run/current-system",
    "/home/linuxbrew",
    "/var/lib/dpkg",
    "/var/lib/rpm",
    "/var/lib/alternatives",
    "/var/lib/texmf",
    "/var/cache/fontconfig",
]

_TOOLCHAINS = [
    ".pyenv",
    ".rustup",
    ".cargo/bin",
    ".nvm",
    ".volta",
    ".bun/bin",
    ".deno/bin",
    ".asdf",
    ".rbenv",
    ".sdkman",
    ".elan",
    ".ghcup",
    "go/bin",
    "sdk",
    ".local/bin",
    ".local/lib",
    ".local/pipx/venvs",
    ".local/share/pipx/venvs",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".local/share/mise/installs",
    "miniconda3",
    "anaconda3",
    "miniforge3",
    "micromamba",
    ".conda/envs",
]

_CREDENTIALS = [
    "/etc/shadow*",
    "/etc/gshadow*",
    "/etc/ssh/*_key",
    "/etc/ssl/private",
    "/etc/pki/tls/private",
    "/etc/sudoers*",
    "/etc/krb5.keytab",
    "/etc/apt/auth.conf*",
    "/etc/environment",
    "/etc/kubernetes",
    "/etc/letsencrypt",
    "/etc/wireguard",
    "/etc/NetworkManager/system-connections",
]


def _is_prefix(directory: str) -> bool:
    return any(os.path.exists(os.path.join(directory, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def exposed(layout: Layout, more: Sequence[str] = ()) -> list[str]:
    """The system, the toolchains under home, this Python and package, what is on PATH, and SHEPHERD_EXPOSE."""
    wanted = [
        *SYSTEM,
        *(os.path.join(layout.home, name) for name in _TOOLCHAINS),
        *more,
        sys.prefix,
        sys.base_prefix,
        os.path.dirname(os.path.dirname(__file__)),
    ]
    for directory in filter(os.path.isabs, os.environ.get("PATH", "").split(":")):
        above = os.path.dirname(os.path.normpath(directory))
        wanted.append(above if _is_prefix(above) else directory)
    wanted += [os.path.expanduser(path) for path in os.environ.get("SHEPHERD_EXPOSE", "").split(":") if path]
    found = {
        spelling(path)
        for path in wanted
        if os.path.isdir(path)
        for spelling in (os.path.abspath, os.path.realpath)
    }
    of_the_branch = (layout.project, f"{layout.work_tree}/.git", *_project_aliases(layout))
    chosen: list[str] = []
    for path in sorted(found):
        replaced = any(is_within(place, path) for place in (layout.home, "/tmp", "/dev", "/proc", "/sys"))
        is_covered = path == layout.work_tree or any(is_within(path, up) for up in (*of_the_branch, *chosen))
        if (path in SYSTEM or not replaced) and not is_covered:
            chosen.append(path)
    return chosen


def _project_aliases(layout: Layout) -> list[str]:
    """The project's other paths, through which a command must reach the branch's files and not the real ones."""
    inside = [alias for alias, real in layout.aliases.items() if is_within(real, layout.project)]
    above = {alias: real for alias, real in layout.aliases.items() if is_within(layout.project, real)}
    return [*inside, *(alias + layout.project.removeprefix(real) for alias, real in above.items())]


def unseen(layout: Layout, paths: Sequence[str]) -> list[str]:
    """The files among `paths` that the host has and a sandbox cannot see."""
    seen = [layout.project, *layout.aliases, *exposed(layout), "/dev", "/proc"]
    there = (path for path in paths if os.path.isabs(path) and os.path.isfile(path))
    return [path for path in there if not any(is_within(os.path.normpath(path), top) for top in seen)]


def environments(layout: Layout, programs: Sequence[str]) -> tuple[str, ...]:
    """The virtual and conda environments that a sandbox would need to see to run these programs."""
    tops = (os.path.dirname(os.path.dirname(os.path.normpath(path))) for path in unseen(layout, programs))
    return tuple(filter(_is_prefix, tops))


def hidden(private: Sequence[str]) -> list[str]:
    """Paths that stay out of sight even inside an exposed directory."""
    return [*private, *(path for pattern in _CREDENTIALS for path in glob(pattern))]
