"""Git's settings: reading them through Git, taking the logins out, and writing them again."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from shepherd.git.command import GitFailed, git

# Signing needs a key, and a file monitor needs a daemon on the host. `read` has expanded the includes already.
_DROPPED_SECTIONS = {"credential", "gpg", "sendemail", "imap", "maintenance", "include", "includeif"}
_DROPPED_NAME = re.compile(
    r"token|pass|secret|key$|extraheader|cookiefile|sslcert|gpgsign|signannot|fsmonitor"
)
_LOGIN_IN_TEXT = re.compile(r"authorization:|bearer |(token|password|secret|key)=", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"\b((?:https?|ftps?|socks\w*)://)[^/\s]*@", re.IGNORECASE)
_FREE_FORM_SECTIONS = {"alias", "pretty"}
"""The sections whose keys the user names freely, so that a word such as "pass" in one means nothing."""


class ConfigEntry(NamedTuple):
    key: str
    value: str | None
    """None for a key that stands alone, which means true."""
    scope: str = ""


def read(directory: str, *options: str, git_dir: str | None = None) -> list[ConfigEntry]:
    """The settings in force in a directory, weakest first. Empty if Git is missing or cannot read them."""
    try:
        output = git(
            directory, "config", *options, "--includes", "--show-scope", "-z", "--list", git_dir=git_dir
        )
    except GitFailed:
        return []
    fields = os.fsdecode(output).split("\0")[:-1]
    pairs = ((scope, *text.partition("\n")) for scope, text in zip(fields[::2], fields[1::2], strict=True))
    return [ConfigEntry(key, value if has_value else None, scope) for scope, key, has_value, value in pairs]


def last(settings: Iterable[ConfigEntry], key: str) -> str | None:
    values = ["true" if each.value is None else each.value for each in settings if each.key == key]
    return values[-1] if values else None


def is_true(settings: Iterable[ConfigEntry], key: str) -> bool:
    return (last(settings, key) or "").lower() in ("true", "yes", "on", "1")


def user_file(settings: Iterable[ConfigEntry], key: str, default: str) -> str:
    """The path in a setting, or else that of the file `default` in Git's directory under XDG_CONFIG_HOME."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return os.path.expanduser(last(settings, key) or f"{config_home}/git/{default}")


def without_logins(settings: Iterable[ConfigEntry]) -> list[ConfigEntry]:
    kept = []
    for key, value, scope in settings:
        section, name = key.partition(".")[0], key.rpartition(".")[2]
        if section in _DROPPED_SECTIONS or (
            section not in _FREE_FORM_SECTIONS and _DROPPED_NAME.search(name)
        ):
            continue
        if _LOGIN_IN_TEXT.search(f"{key} {value}") or (name == "proxy" and "@" in (value or "")):
            continue
        kept.append(
            ConfigEntry(_LOGIN_IN_URL.sub(r"\1", key), value and _LOGIN_IN_URL.sub(r"\1", value), scope)
        )
    return kept


def as_file(settings: Iterable[ConfigEntry]) -> bytes:
    lines, current = [], ""
    for key, value, _ in settings:
        group, _, name = key.rpartition(".")
        if group != current:
            section, has_subsection, subsection = group.partition(".")
            lines.append(f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]")
            current = group
        lines.append(f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
