"""The user's own Git settings as a sandbox gets them: without logins, and with copies of the files that they name.

The settings are read when a sandbox starts, like the rest of the host's system, and are not recorded.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from shepherd.git import config
from shepherd.git.config import ConfigEntry
from shepherd.trace.layout import is_within

CONFIG_FILE = "config"
_DEFAULTS = [ConfigEntry("user.name", "Shepherd"), ConfigEntry("user.email", "shepherd@localhost")]
_DEFAULT_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_FILE_KEYS = {
    *_DEFAULT_FILES,
    "core.hookspath",
    "commit.template",
    "init.templatedir",
    "blame.ignorerevsfile",
    "http.sslcainfo",
}
_COMMAND_KEYS = re.compile(
    r"(filter|diff|merge)\..*\.(clean|smudge|process|textconv|command|driver)|alias\..*"
)
_PATH_IN_COMMAND = re.compile(r"(?<![\w/.$}-])(?:~|\$HOME|\$\{HOME\})?/[^\s'\";|&<>()]+")
_SCRIPTS = (".py", ".sh", ".pl", ".rb", ".js", ".sed", ".awk", ".jq")
_MAX_BYTES = 1 << 20


def names_host_file(setting: ConfigEntry, work_tree: str) -> bool:
    path = os.path.expanduser(setting.value or "")
    return setting.key in _FILE_KEYS and os.path.isabs(path) and not is_within(path, work_tree)


def files(project: str, directory: str, visible: list[str], *, keep_proxies: bool = True) -> dict[str, bytes]:
    """The config file and the files that it names, by their paths under `directory` in the sandbox.

    A file in one of the `visible` directories is not copied, since the sandbox sees it already. Without
    `keep_proxies`, Git is left to take its proxy from the sandbox's variables.
    """
    copies = _Copies(directory, [project, *visible])
    found = config.read(project if os.path.isdir(project) else "/")
    settings = [ConfigEntry(key, config.user_file([], key, name)) for key, name in _DEFAULT_FILES.items()]
    settings += [
        each for each in found if each.scope not in ("local", "worktree") or names_host_file(each, project)
    ]
    settings = [each for each in settings if keep_proxies or not each.key.endswith(".proxy")]
    moved = [copies.moved(each) for each in config.without_logins(settings)]
    text = config.as_file([*_DEFAULTS, *moved, ConfigEntry("safe.directory", "*")])
    return {**copies.files, f"{directory}/{CONFIG_FILE}": text}


class _Copies:
    def __init__(self, directory: str, visible: list[str]) -> None:
        self.files: dict[str, bytes] = {}
        self._directory = directory
        self._visible = visible

    def moved(self, setting: ConfigEntry) -> ConfigEntry:
        if setting.value and setting.key in _FILE_KEYS:
            return setting._replace(value=self._copy(os.path.expanduser(setting.value)))
        if setting.value and _COMMAND_KEYS.fullmatch(setting.key):
            return setting._replace(value=_PATH_IN_COMMAND.sub(self._program, setting.value))
        return setting

    def _program(self, word: re.Match[str]) -> str:
        """Copy a path in a command if it is a program. Other files, such as a filter's key, stay outside."""
        path = os.path.expanduser(re.sub(r"^\$\{?HOME\}?", "~", word[0]))
        is_program = os.path.isfile(path) and (os.access(path, os.X_OK) or path.endswith(_SCRIPTS))
        return self._copy(path) if is_program else word[0]

    def _copy(self, path: str) -> str:
        if not os.path.isabs(path) or any(is_within(path, each) for each in self._visible):
            return path
        copy = f"{self._directory}/files{os.path.normpath(path)}"
        source = Path(path)
        inner = (
            [*source.glob("*"), *source.glob("hooks/*"), *source.glob("info/*")]
            if os.path.isdir(path)
            else []
        )
        for file in (source, *inner):
            with suppress(OSError):
                # Every copy is executable, so a hook that was switched off by its mode is left behind.
                is_wanted = file == source or file.parent.name == "info" or os.access(file, os.X_OK)
                if is_wanted and file.is_file() and file.stat().st_size <= _MAX_BYTES:
                    self.files[os.path.normpath(f"{copy}/{file.relative_to(source)}")] = file.read_bytes()
        return copy if any(is_within(name, copy) for name in self.files) else path
