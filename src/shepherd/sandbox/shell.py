"""Carrying a shell's directory and exported variables from one command to the next.

Each command gets a new bash, which reports its state as it ends. A commit records only how the variables
differ from the defaults, so that it depends neither on the machine nor on where the project lies.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache

from shepherd.errors import ShepherdError
from shepherd.trace.commits import ShellState
from shepherd.trace.layout import Layout, is_within

GIT_CONFIG = "/run/shepherd/gitconfig"

_INHERITED = re.compile(
    r"PATH|LANG|LANGUAGE|LC_[A-Z]+|TZ|USER|LOGNAME|LD_LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|PYENV_(ROOT|VERSION)"
    r"|(RUSTUP|JAVA|ELAN|VOLTA)_HOME|GOROOT|NVM_DIR|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
_UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_CONFIG_SYSTEM": GIT_CONFIG,
}
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_BASH_OWN = frozenset({"_", "PWD", "SHLVL", "SHELLOPTS", "BASHOPTS"})
_MAX_VARIABLE, _MAX_ENVIRONMENT = 120_000, 1_000_000  # Past the kernel's limits, no later shell could start.

# One line, so that errors give the command's own line numbers. The trap covers `exit`; the last call covers
# a command that sets its own trap.
_SCRIPT = (
    "__shepherd_save() {{ builtin local status=$?; [[ $BASHPID == $$ ]] && "
    "{{ builtin printf '\\0%s\\0' \"${{PWD-}}\"; builtin declare -px; }} >&{state}; builtin return $status; }}; "
    "IFS= read -r -d '' -u {command} __shepherd_command; exec {command}<&-; {enter}; "
    "trap '{{ __shepherd_save; }} 2>/dev/null' EXIT; "
    'eval "$__shepherd_command"; {{ __shepherd_save; __shepherd_status=$?; set +xv; }} 2>/dev/null; '
    "builtin exit $__shepherd_status"
)
_DECLARATION = re.compile(
    rb"""^(?:declare|export) -(\w+) (\w+)=(?:"((?:[^"\\]|\\.)*+)"|\$'((?:[^'\\]|\\.)*+)')$""", re.M | re.S
)
_C_ESCAPES = dict(zip(b"abEefnrtv", b"\a\b\x1b\x1b\f\n\r\t\v", strict=True))


def interactive(label: str, term: str) -> str:
    """A command that hands the terminal to a new bash, which reports its state as the first would have."""
    start = (
        f"PS1={shlex.quote(f'({label}) ')}'\\w\\$ '; unset HISTFILE; __shepherd_term=$TERM; TERM={shlex.quote(term)}; "
        "trap '{ TERM=$__shepherd_term; __shepherd_save; } 2>/dev/null' EXIT"
    )
    return f"# interactive\nexec bash --rcfile <(declare -f __shepherd_save; echo {shlex.quote(start)}) -i"


def split_secrets(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to record, and those whose names suggest that they must never be."""
    for name, value in env.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise ShepherdError(
                f"{name!r} is not a variable name. Use letters, digits and underscores in env."
            )
        if not isinstance(value, str) or "\0" in value or len(os.fsencode(value)) > _MAX_VARIABLE:
            raise ShepherdError(f"env[{name!r}] must be a string of up to {_MAX_VARIABLE} bytes without NUL.")
    secrets = {name: value for name, value in env.items() if _SECRET.search(name)}
    return {name: value for name, value in env.items() if name not in secrets}, secrets


class Shell:
    def __init__(self, layout: Layout, secrets: Mapping[str, str]) -> None:
        self._project = layout.project
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        self._defaults = {
            "PATH": os.defpath,
            **inherited,
            **_UNATTENDED,
            "HOME": layout.home,
            "SHEPHERD_PROJECT": layout.project,
            **secrets,
        }
        self.parse = lru_cache(maxsize=16)(self._parse)

    def launch(self, state: ShellState, command_fd: int, state_fd: int) -> tuple[list[str], dict[str, str]]:
        """The arguments and environment of a bash that reads its command from one descriptor."""
        env = {name: value for name, value in {**self._defaults, **state.env}.items() if value is not None}
        directory = shlex.quote(os.path.normpath(os.path.join(self._project, state.cwd)))
        previous = (
            f"OLDPWD={shlex.quote(env['OLDPWD'])}" if "OLDPWD" in env else "unset OLDPWD; export OLDPWD"
        )
        enter = f"cd {directory} 2>/dev/null || cd {shlex.quote(self._project)}; {previous}"
        return ["bash", "-c", _SCRIPT.format(command=command_fd, state=state_fd, enter=enter)], env

    def _parse(self, report: bytes) -> tuple[ShellState | None, tuple[str, ...]]:
        """The state in a shell's last report, and what could not be kept. None if it made no report."""
        if len(parts := report.split(b"\0")) < 3:
            return None, ()
        env: dict[str, str] = {}
        skipped = []
        room = _MAX_ENVIRONMENT
        for _, raw_name, plain, escaped in _DECLARATION.findall(parts[-1]):
            value = re.sub(rb'\\([$`"\\])', rb"\1", plain) if plain else _unescape(escaped)
            if (name := raw_name.decode()) in _BASH_OWN or b"\0" in value:
                continue
            if len(value) > min(room, _MAX_VARIABLE):
                skipped.append(f"${name} (too long)")
                continue
            room -= len(name) + len(value) + 10
            env[name] = os.fsdecode(value)
        changes = {
            name: env.get(name)
            for name in sorted(env.keys() | self._defaults.keys())
            if env.get(name) != self._defaults.get(name)
        }
        cwd = os.fsdecode(parts[-2][:4096]) or self._project
        cwd = os.path.relpath(cwd, self._project) if is_within(cwd, self._project) else cwd
        return ShellState(cwd, changes), tuple(skipped)


def _unescape(text: bytes) -> bytes:
    def character(match: re.Match[bytes]) -> bytes:
        octal, other = match.groups()
        return bytes([int(octal, 8) & 255 if octal else _C_ESCAPES.get(other[0], other[0])])

    return re.sub(rb"\\(?:([0-7]{1,3})|(.))", character, text, flags=re.S)
