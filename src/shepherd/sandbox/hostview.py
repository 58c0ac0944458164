"""Which of the host's paths a sandbox may read. All else on the host is out of its reach."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from glob import glob

from shepherd.sandbox import toolchains
from shepherd.sandbox.installations import Installations, environment_of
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

_HOME_CREDENTIALS = [
    ".ssh",
    ".gnupg",
    ".aws",
    ".azure",
    ".kube",
    ".docker/config.json",
    ".config/gh",
    ".config/gcloud",
    ".local/share/keyrings",
    ".password-store",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
]
_LOGIN_FILES = [".env", ".netrc", ".npmrc", ".pypirc", ".git-credentials", ".git/config"]
"""Files that may hold credentials, in the home directory or at the top of an installation."""
_APPLICATION_DATA = [".config", ".local/share", ".cache"]
"""Directories of the home that all applications share, and that no link or variable may show whole."""
_UNSEARCHED = re.compile(r"(/usr)?/s?bin|/mnt/[a-z]/.*")
"""Directories on PATH that would take long to search: the system's own, and Windows drives under WSL."""


class HostView:
    """What a sandbox sees of the host.

    That is the system, the toolchains under home, this Python and package, the programs on PATH with all that they
    need, the files that toolchains' settings name, and SHEPHERD_EXPOSE. `more` has further directories and programs.
    """

    def __init__(
        self, layout: Layout, more: Sequence[str] = (), warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self._layout = layout
        self._home = os.path.realpath(layout.home)
        of_the_branch = (layout.project, f"{layout.work_tree}/.git", *_project_aliases(layout))
        self._covered = tuple(f"{path}/" for path in of_the_branch)
        """The start of every path that a sandbox has already."""
        self._credentials = [os.path.realpath(f"{self._home}/{name}") for name in _HOME_CREDENTIALS]
        self._credentials += _login_files(self._home)
        self.settings = toolchains.Settings(layout.home, warn)
        self.paths: list[str] = []
        """The directories and files to show. None lies within another."""
        self.links: dict[str, str] = {}
        """The other names by which those files are reached, each with the file's real path."""

        asked = os.environ.get("SHEPHERD_EXPOSE", "").split(":")
        self._asked = _directories(map(os.path.expanduser, filter(None, asked)))
        programs, named = _installations(more), self.settings.named_paths()
        usual = [f"{layout.home}/{name}" for name in _TOOLCHAINS]
        own = [sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__))]
        found = _directories([*SYSTEM, *usual, *own, *_on_path(), *more, *programs.directories, *named])
        for directory in sorted(found | self._asked):
            if not self._is_covered(directory) and self._may_show(directory):
                self._show(directory)
        for file in sorted({*programs.files, *filter(os.path.isfile, named)}):
            self._add_file(os.path.normpath(file))

    def _is_covered(self, path: str) -> bool:
        return path == self._layout.work_tree or f"{path}/".startswith(self._covered)

    def _show(self, path: str) -> None:
        self.paths.append(path)
        self._covered += (f"{path}/",)

    def _may_show(self, directory: str) -> bool:
        if directory in SYSTEM:
            return True
        real = os.path.realpath(directory)
        kept = [self._layout.home, self._home, "/tmp", "/dev", "/proc", "/sys"]
        if directory not in self._asked:
            if real in self._credentials or is_within(real, self._layout.project):
                return False
            kept += [f"{self._home}/{name}" for name in _APPLICATION_DATA]
        return not any(is_within(place, directory) or is_within(place, real) for place in kept)

    def _add_file(self, path: str) -> None:
        if self._is_covered(path):
            return
        real = os.path.realpath(path)
        if any(is_within(real, each) for each in self._credentials):
            return
        if not self._is_covered(real):
            self._show(real)
        if real != path:
            self.links[path] = real

    def sees(self, path: str) -> bool:
        path = os.path.normpath(path)
        others = (*self._layout.aliases, *self.links, "/dev", "/proc")
        return self._is_covered(path) or any(is_within(path, top) for top in others)

    def hidden(self, private: Sequence[str]) -> list[str]:
        """Paths that stay out of sight even inside a directory that is shown."""
        installed = (path for path in self.paths if path not in SYSTEM and path not in self._asked)
        logins = {*self._credentials, *(file for path in installed for file in _login_files(path))}
        unasked = [path for path in logins if not any(is_within(path, each) for each in self._asked)]
        system = [path for pattern in _CREDENTIALS for path in glob(pattern)]
        found = {*private, *system, *filter(os.path.lexists, unasked)}
        return [path for path in found if not any(is_within(path, other) for other in found - {path})]


def _directories(paths: Iterable[str]) -> set[str]:
    """Those that are directories, each as it is spelt and by its real path."""
    return {
        spelling(path)
        for path in paths
        if os.path.isdir(path)
        for spelling in (os.path.abspath, os.path.realpath)
    }


def _on_path() -> set[str]:
    return set(map(os.path.normpath, filter(os.path.isabs, os.environ.get("PATH", "").split(":"))))


def _installations(more: Sequence[str]) -> Installations:
    programs = Installations()
    for directory in _on_path():
        if not _UNSEARCHED.fullmatch(directory):
            programs.add_all(directory)
    for program in (sys.executable, *more):
        programs.add(program)
    return programs


def _login_files(directory: str) -> list[str]:
    return [os.path.realpath(path) for name in _LOGIN_FILES if os.path.isfile(path := f"{directory}/{name}")]


def _project_aliases(layout: Layout) -> list[str]:
    """The project's other paths, through which a command must reach the branch's files and not the real ones."""
    inside = [alias for alias, real in layout.aliases.items() if is_within(real, layout.project)]
    above = {alias: real for alias, real in layout.aliases.items() if is_within(layout.project, real)}
    return [*inside, *(alias + layout.project.removeprefix(real) for alias, real in above.items())]


def unseen(layout: Layout, paths: Sequence[str]) -> list[str]:
    """The files among `paths` that the host has and a sandbox cannot see."""
    view = HostView(layout)
    return [path for path in paths if os.path.isabs(path) and os.path.isfile(path) and not view.sees(path)]


def environments(layout: Layout, words: Sequence[str]) -> tuple[str, ...]:
    """What a sandbox needs as `more` to run a command of these words, which may name programs by their full paths."""
    files = [path for path in map(os.path.expanduser, words) if os.path.isabs(path) and os.path.isfile(path)]
    if not files:
        return ()
    view, needed = HostView(layout), []
    for path in map(os.path.normpath, files):
        (program := Installations()).add(path)
        if not all(map(view.sees, program.files)):
            needed.append(path)
        elif not view.sees(path) and (environment := environment_of(os.path.dirname(path))):
            needed.append(environment)
    return tuple(needed)
