"""The user's settings for common toolchains as a sandbox gets them: without logins, and with the files that they name.

Like the rest of the host's system, they are read when a backend starts, and are not recorded.
"""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_VARIABLES = re.compile(
    r"""
    PATH | LANG | LANGUAGE | LC_[A-Z]+ | TZ | USER | LOGNAME
    | GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL) | GIT_LFS_SKIP_SMUDGE
    # Where toolchains are, and which version of each is wanted
    | VIRTUAL_ENV | CONDA_PREFIX | (PYENV|RBENV)_(ROOT|VERSION) | (RUSTUP|JAVA|ELAN|VOLTA|CUDA)_HOME | RUSTUP_TOOLCHAIN
    | GOROOT | GOTOOLCHAIN | GOFLAGS | NVM_DIR | NODE_PATH | (LD_LIBRARY|LIBRARY|PKG_CONFIG)_PATH | CPATH
    # Certificate authorities
    | (NIX_)?SSL_CERT_FILE | SSL_CERT_DIR | (REQUESTS|CURL|AWS)_CA_BUNDLE | NODE_EXTRA_CA_CERTS | DENO_CERT
    | GIT_SSL_CA(INFO|PATH) | CARGO_HTTP_CAINFO | UV_NATIVE_TLS | PIP_CERT | (?i:NPM_CONFIG_(CAFILE|STRICT_SSL))
    # Registries
    | (PIP|UV)_((EXTRA_)?INDEX_URL|FIND_LINKS) | PIP_(TRUSTED_HOST|NO_INDEX) | UV_(DEFAULT_)?INDEX
    | (?i:NPM_CONFIG_REGISTRY) | COREPACK_NPM_REGISTRY | YARN_(REGISTRY|NPM_REGISTRY_SERVER)
    | GO(NO)?(PROXY|SUMDB) | GOPRIVATE
    """,
    re.VERBOSE,
)
_PIP_KEYS = re.compile(r"(extra-)?index-url|no-index|find-links|trusted-host|cert|(default-)?timeout|retries")
_NPM_LINE = re.compile(
    r"^[ \t]*((?:@[\w.-]+:)?registry|cafile|strict-ssl)[ \t]*=[ \t]*([^\n;#]*[^\s;#])", re.M
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s,\"']*")
"""A user and a password, or a query, which may hold a token."""
_SIGN_OF_LOGIN = re.compile(r"://[^/\s]*@|_auth|_password")
_SEPARATOR = re.compile(r"file://|:(?!//)|\s+")


def _without_logins(value: str) -> str:
    return _LOGIN_IN_URL.sub("", value) if "://" in value else value


def variables() -> dict[str, str]:
    """Those of the user's variables that pass into a sandbox."""
    return {name: _without_logins(value) for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def _pip_settings(texts: list[str]) -> str:
    parser, lines = configparser.RawConfigParser(strict=False), []
    for text in texts:
        parser.read_string(text)
    for section in parser.sections():
        lines.append(f"[{section}]")
        for key, value in parser.items(section):
            if _PIP_KEYS.fullmatch(key.replace("_", "-")):
                lines.append(f"{key} = {_without_logins(value)}".replace("\n", "\n  "))
    return "".join(f"{line}\n" for line in lines)


def _npm_settings(texts: list[str]) -> str:
    return "".join(
        f"{key} = {_without_logins(value)}\n" for key, value in _NPM_LINE.findall("\n".join(texts))
    )


class _Tool(NamedTuple):
    variable: str
    """The variable that names its file of settings."""
    place: str
    """That file's usual path in the home directory."""
    own_files: list[str]
    """The user's files that it reads, the weakest first."""
    shared_files: list[str]
    """The files that it reads in directories that a sandbox sees."""
    registry_settings: Callable[[list[str]], str]


def _tools(home: str) -> list[_Tool]:
    config = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    pip, npm = os.environ.get("PIP_CONFIG_FILE"), os.environ.get("NPM_CONFIG_USERCONFIG")
    environments = [sys.prefix, *filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))]
    return [
        _Tool(
            "PIP_CONFIG_FILE",
            ".config/pip/pip.conf",
            [pip] if pip else [f"{home}/.pip/pip.conf", f"{config}/pip/pip.conf"],
            [f"{directory}/pip.conf" for directory in ("/etc", "/etc/xdg/pip", *environments)],
            _pip_settings,
        ),
        _Tool(
            "NPM_CONFIG_USERCONFIG",
            ".npmrc",
            [npm or os.environ.get("npm_config_userconfig") or f"{home}/.npmrc"],  # noqa: SIM112
            ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"],
            _npm_settings,
        ),
    ]


def _read(path: str) -> str:
    """Empty if it is absent or closed to the user, as the tool itself would take it."""
    with suppress(OSError):
        return Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
    return ""


class Settings:
    """The registry settings of pip and npm."""

    def __init__(self, home: str, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.home_files: dict[str, bytes] = {}
        """The files that the sandbox's home starts with, by their paths in it."""
        self.variables: dict[str, str] = {}
        """For each of those, the variable that can point to it elsewhere."""
        self.replacements: dict[str, bytes] = {}
        """What to show in place of each shared file that holds a login."""
        for tool in _tools(home):
            if cleaned := self._cleaned(tool, tool.own_files):
                self.home_files[tool.place], self.variables[tool.place] = cleaned, tool.variable
            for path in tool.shared_files:
                if _SIGN_OF_LOGIN.search(_read(path)):
                    self.replacements |= dict.fromkeys(
                        (path, os.path.realpath(path)), self._cleaned(tool, [path])
                    )

    def _cleaned(self, tool: _Tool, paths: list[str]) -> bytes:
        try:
            return tool.registry_settings(list(map(_read, paths))).encode(errors="surrogateescape")
        except configparser.Error:  # Its text would quote the line, which may hold a password.
            present = " or ".join(filter(os.path.exists, paths))
            self._warn(f"Commands go without the settings in {present}, which is not a valid INI file.")
            return b""

    def named_paths(self) -> list[str]:
        """The host's files and directories that these settings and the variables name, less any with a private key."""
        values = [value for name, value in variables().items() if name != "PATH"]
        lines = os.fsdecode(b"".join(self.home_files.values())).splitlines()
        values += [line.rpartition(" = ")[2].strip(" \"'") for line in lines]
        # A value is one path, which may hold spaces, or a list of paths and URLs.
        words = {*values, *(word for value in values for word in _SEPARATOR.split(value))}
        paths = (os.path.expanduser(word) for word in words)
        return [path for path in paths if os.path.isabs(path) and _is_harmless(path)]


def _is_harmless(path: str) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and "PRIVATE KEY-----" not in _read(path))
