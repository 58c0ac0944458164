"""Finding the keys and tokens in an agent's settings and files, so that they stay outside the sandbox."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shepherd.runtime.wrapped.setup.documents import Document, strings, table
from shepherd.sandbox.shell import is_secret

REDACTED = "[secret]"

_CREDENTIAL_FILE = re.compile(
    r"/(\.ssh|\.aws|\.gnupg|\.kube)/|/(\.env(\.[^/]*)?|\.envrc|\.netrc|\.npmrc|\.pypirc|\.git-credentials|id_[a-z0-9]+"
    r"|auth\.json|\.claude\.json|[^/]*\.(env|pem|key|p12|pfx)"
    r"|([^/]*[._-])?(credentials?|creds|secrets?|token|api_?key)(\.(json|ya?ml|toml|txt))?)$",
    re.IGNORECASE,
)
_LOGIN_WORD = re.compile(r"(^|_)(AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|PASS|PAT|PWD|WEBHOOK)($|_)")
_RANDOM = re.compile(
    r"(?<![a-z\d])(?=[a-z]*\d)[a-z\d]{16,}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE
)
_WORD = re.compile(r"""[^\s"'(),;]+""")
_PUBLIC_SETTING = re.compile(r"hash|sha$|version|model|matcher|^deny$|^ask$|(?-i:ID|Id)$", re.IGNORECASE)
"""Settings that hold long random words which are no secrets."""
_NAMED_VALUE = re.compile(r"""([A-Za-z][\w-]{0,63})(?:=|: ?)["']?([^\s"'&;]+)""")
_FLAG_VALUE = re.compile(r"""(?<!\S)--?([\w-]+) +["']?([^\s"'-][^\s"']*)""")
_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_IN_TEXT = [
    (clue, re.compile(pattern))
    for clue, pattern in (
        (rb"sk-", rb"sk-(?<!\wsk-)(?=[\w-]*\d)[\w-]{20,}"),
        (rb"gh", rb"gh[pousr]_\w{30,}"),
        (rb"github_pat_", rb"github_pat_\w{30,}"),
        (rb"glpat-", rb"glpat-[\w-]{20,}"),
        (rb"xox", rb"xox[abprs]-[\w-]{20,}"),
        (rb"AKIA", rb"AKIA[A-Z0-9]{16}\b"),
        (rb"AIza", rb"AIza[\w-]{35}\b"),
        (rb"eyJ", rb"eyJ[\w-]{10,4096}\.eyJ[\w-]{10,}\.[\w-]{10,}"),
        (rb"PRIVATE KEY", rb"(?<=PRIVATE KEY-----)(?:[\w+/=\s]|\\n){64,}"),
        (rb"hooks.slack.com", rb"(?<=hooks\.slack\.com/services/)[\w/]{20,}"),
    )
]
_NAMED_IN_TEXT = re.compile(
    rb"""(?:(?:KEY|TOKEN|SECRET|PASSWORD)["']?\ ?[=:]\ ?["']?
        | (?:[Kk]ey|[Tt]oken|[Ss]ecret|[Pp]assword)["']?(?:\ ?[=:]\ ?["']|:\ )
        | Bearer\ )
    ((?=[\w+/=.-]*\d)[\w+/=.-]{12,}+)(?![(\[])
    | ://[^\s:/@"']{0,64}:((?!\d+[/,])[^\s@"'$<{]{6,256})@""",
    re.VERBOSE,
)
"""A value with a digit that is given to a secret's name, or the password in a URL."""
_SERVER_TABLES = ("mcpServers", "mcp_servers")


def is_credential_file(path: Path) -> bool:
    return any(_CREDENTIAL_FILE.search(str(each)) for each in (path, path.resolve()))


def _names_secret(name: str, value: str) -> bool:
    """Whether the name of a variable, a setting or a flag says that its value is a secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    return is_secret(name, value) or (
        bool(_LOGIN_WORD.search(name)) and not name.endswith(("_TYPE", "_METHOD"))
    )


def _is_random(word: str) -> bool:
    return not word.startswith(("/", "~/", "$")) and bool(_RANDOM.search(word))


def is_secret_variable(name: str, value: str) -> bool:
    """In doubt, it is one."""
    is_public = bool(_PUBLIC_SETTING.search(name))
    return _names_secret(name, value) or (not is_public and any(map(_is_random, _WORD.findall(value))))


def _secrets_in(text: str, *, is_public: bool = False) -> list[str]:
    """The parts of a setting's value, such as a command or a URL, that may be secrets."""
    named = [*_NAMED_VALUE.findall(text), *_FLAG_VALUE.findall(text)]
    found = [value for name, value in named if _names_secret(name, "1" if value.isdecimal() else "")]
    found += re.findall(r"""\b(?:Bearer|Basic) ([^\s"']+)""", text)
    found += [
        word for word in _WORD.findall(text) if is_secret("", word) or (not is_public and _is_random(word))
    ]
    return [each for each in found if not each.startswith(("$", "*")) and each not in ("Bearer", "Basic")]


class Scrubber:
    """Takes secrets out of settings, and remembers them so as to find their copies in other files."""

    def __init__(self, warn: Callable[[str], None], given: Iterable[str] = ()) -> None:
        """`given` names the secret variables that the user has chosen to pass into the sandbox."""
        self._warn = warn
        self._given = set(given)
        self._known: set[bytes] = set()
        self.variables: dict[str, str] = {}
        """The user's variables, none of them secret, to which MCP servers refer."""
        self.remember(value for name, value in os.environ.items() if is_secret(name, value))

    def remember(self, values: Iterable[str]) -> None:
        """Short words and paths are passed over, since ordinary text has them too."""
        for value in values:
            if len(value) >= 8 and not value.startswith("/") and (len(value) >= 16 or not value.isalpha()):
                self._known.add(value.encode(errors="replace"))

    def text(self, data: bytes) -> bytes:
        """A file's content less the secrets that are known, or that have a key's form."""
        mask = REDACTED.encode()
        for secret in sorted(self._known, key=len, reverse=True):
            data = data.replace(secret, mask)
        if b"\0" in data:
            return data
        for clue, pattern in _IN_TEXT:
            if clue in data:
                data = pattern.sub(mask, data)
        return _NAMED_IN_TEXT.sub(lambda match: match[0].replace(match[1] or match[2], mask), data)

    def settings(self, document: Document, file: str) -> Document:
        """The settings less their secrets. `file` is for the warnings."""
        clean: Document = {}
        for key, value in document.items():
            if key in _SERVER_TABLES and isinstance(value, dict):
                clean[key] = {
                    name: each for name, each in value.items() if self._keeps_server(name, each, file)
                }
            elif key in ("env", "set") and isinstance(value, dict):
                clean[key] = {
                    name: each for name, each in value.items() if self._keeps_variable(name, each, file)
                }
            elif key.lower().endswith("headers") or (isinstance(value, str) and _names_secret(key, value)):
                self.remember(text for _, text in strings(value))
                self._warn(f"The setting {key} of {file} is left out, as it may hold a secret.")
            else:
                clean[key] = self._value(key, value, file)
        return clean

    def _value(self, key: str, value: Any, file: str) -> Any:
        if isinstance(value, dict):
            return self.settings(value, file)
        if isinstance(value, list):
            return [self._value(key, each, file) for each in value]
        if isinstance(value, str) and key != "description":
            for secret in _secrets_in(value, is_public=bool(_PUBLIC_SETTING.search(key))):
                self.remember([secret])
                self._warn(
                    f"What may be a secret in the setting {key} of {file} is replaced with {REDACTED}."
                )
                value = value.replace(secret, REDACTED)
        return value

    def _keeps_variable(self, name: str, value: object, file: str) -> bool:
        if not is_secret_variable(name, str(value)):
            return True
        self.remember([str(value)])
        self._warn(f"The variable {name} of {file} is left out, as it may hold a secret.")
        return False

    def _keeps_server(self, name: str, server: object, file: str) -> bool:
        if not isinstance(server, dict):
            return False
        if held := _held_by(server):
            self.remember(held)
            self._warn(f"The MCP server {name} of {file} is left out, as its settings may hold a secret.")
            return False
        wanted = {each: os.environ.get(each, "") for each in _wanted_by(server) - self._given}
        if secret := sorted(each for each, value in wanted.items() if is_secret_variable(each, value)):
            self._warn(
                f"The MCP server {name} of {file} is left out, as it needs the secret {secret[0]}. "
                f"To let that into the sandbox, pass --secret {secret[0]}."
            )
            return False
        self.variables |= {
            each: value for each, value in wanted.items() if value and each not in ("HOME", "PATH")
        }
        return True


def holds_secret(settings: Document) -> bool:
    """Whether a variable or an MCP server in these settings is given a secret."""
    servers = [table(settings, key, name) for key in _SERVER_TABLES for name in table(settings, key)]
    variables = strings(table(settings, "env"))
    return any(map(_held_by, servers)) or any(is_secret_variable(*each) for each in variables)


def _held_by(server: Document) -> list[str]:
    """What may be secrets in an MCP server's settings. A reference to a variable is none."""
    held = _secrets_in(" ".join(text for _, text in strings([server.get("command"), server.get("args")])))
    for key, value in server.items():
        for name, text in strings(value, key):
            if (
                key in ("command", "args")
                or "env_" in key
                or not _REFERENCE.sub("", text).removeprefix("Bearer ")
            ):
                continue
            is_header = key.lower().endswith("headers") and name.lower() not in ("accept", "content-type")
            has_query = key.lower().endswith("url") and re.search(r"\?.*=[^$]", text)
            if is_header or has_query or is_secret_variable(name, text) or _secrets_in(text):
                held += [text, text.removeprefix("Bearer "), *_secrets_in(text)]
    return held


def _wanted_by(server: Document) -> set[str]:
    """The variables that an MCP server's settings refer to, in Claude Code's way or in Codex's."""
    named = [server.get("env_vars"), server.get("bearer_token_env_var"), table(server, "env_http_headers")]
    wanted = {text for _, text in strings(named)}
    return wanted.union(*(_REFERENCE.findall(text) for _, text in strings(server)))
