"""Carrying a shell's directory and exported variables from one command to the next.

Each command gets a new bash, which reports its state as it ends. A commit records only how the variables
differ from the defaults, so that it depends neither on the machine nor on where the project lies.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from shepherd.errors import SandboxUnavailable, ShepherdError
from shepherd.sandbox import toolchains
from shepherd.sandbox.helper.messages import Credentials, Launch, ProcessInfo, Restart
from shepherd.sandbox.helper.wire import COMMAND_FD, GATE_FD, STATE_FD
from shepherd.sandbox.proxy.allowlist import proxy_variables
from shepherd.trace.commits import Process, ShellState
from shepherd.trace.images import Account, Settings
from shepherd.trace.layout import is_within

if TYPE_CHECKING:
    from shepherd.sandbox.config import BackendConfig

_IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
}
_BASH_OWN = frozenset({"_", "PWD", "SHLVL", "SHELLOPTS", "BASHOPTS"})
_MAX_VARIABLE, _MAX_ENVIRONMENT = 120_000, 1_000_000  # Past the kernel's limits, no later shell could start.

# One line, so that errors give the command's own line numbers. The trap covers `exit`; the last call covers
# a command that sets its own trap. A shell that has succeeded and has nothing left to do says so with a signal,
# since exiting takes as long as all the rest.
_SCRIPT = (
    "__shepherd_save() {{ builtin local status=$?; [[ $BASHPID == $$ ]] && "
    "{{ builtin printf '\\0%s\\0' \"${{PWD-}}\"; builtin declare -px; builtin printf '\\0'; "
    "builtin jobs -rp; builtin jobs -r; }} >&{state}; builtin return $status; }}; "
    "read -r -u {gate} _; SECONDS=0; IFS= read -r -d '' -u {command} __shepherd_command; "
    "exec {gate}<&- {command}<&-; {enter}; "
    "trap '{{ case ${{__shepherd_status-}} in 0) builtin kill -s URG $PPID || :;; *) __shepherd_save;; esac; }} "
    "2>/dev/null' EXIT; "
    'eval "$__shepherd_command"; {{ __shepherd_save; __shepherd_status=$?; set +xv; }} 2>/dev/null; '
    "builtin exit $__shepherd_status"
)
_DECLARATION = re.compile(
    rb"""^(?:declare|export) -(\w+) (\w+)=(?:"((?:[^"\\]|\\.)*+)"|\$'((?:[^'\\]|\\.)*+)')$""", re.M | re.S
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL")
_ORDINARY_WORD = re.compile(r"TOKENI[SZ](?:ERS?|ATION|E)|KEY(?:BOARD|MAP|WORD)S?|(?:MON|HOT)KEYS?")
"""Words that only happen to contain KEY or TOKEN."""
_LOGIN_WORD = re.compile(r"AUTH|PASS|PWD|PIN|CRED|PRIVATE|BEARER|COOKIE")
"""Other signs of a secret, for any of which a doubtful name gets no exception."""
_QUANTITY_WORDS = frozenset({"MAX", "MIN", "NUM", "LIMIT", "BUDGET", "COUNT", "LENGTH", "SIZE", "PER"})
_SECRET_VALUE = re.compile(
    r"""
    ://[^\s:/@]{0,256}:(?!\d+[/,])\S{1,4096}@   # user:password@ in a URL, as opposed to host:port/path@
    | https?://[^\s/@]{1,4096}@                 # a token in the place of the user
    | (?:^|[?&;\s])(?:\w{0,32}password|passwd|pwd)=[^\s&;]   # in a query or a connection string
    """,
    re.IGNORECASE | re.VERBOSE,
)
_C_ESCAPES = dict(zip(b"abEefnrtv", b"\a\b\x1b\x1b\f\n\r\t\v", strict=True))


def interactive(label: str, term: str) -> str:
    """A command that hands the terminal to a new bash, which reports its state as the first would have."""
    start = (
        f"PS1={shlex.quote(f'({label}) ')}'\\W\\$ '; unset HISTFILE; __shepherd_term=$TERM; TERM={shlex.quote(term)}; "
        "trap '{ TERM=$__shepherd_term; __shepherd_save; } 2>/dev/null' EXIT"
    )
    return f"# interactive\nexec bash --rcfile <(declare -f __shepherd_save; echo {shlex.quote(start)}) -i"


def secret_values(variables: Mapping[str, str]) -> list[str]:
    """Those that are long enough not to occur in a text by chance."""
    return [value for name, value in variables.items() if is_secret(name) and len(value) >= 12]


def is_secret(name: str, value: str = "") -> bool:
    """Whether a variable must never be recorded. In doubt, and without its value, it counts as a secret."""
    if _SECRET_VALUE.search(value):
        return True
    name = name.upper()
    if not _SECRET_NAME.search(name):
        return False
    words = [word for word in name.split("_") if not _ORDINARY_WORD.fullmatch(word)]
    if value.isdecimal() and _QUANTITY_WORDS.intersection(words):  # A number of a model's tokens.
        words = [word for word in words if word not in ("TOKEN", "TOKENS")]
    return any(_SECRET_NAME.search(word) or _LOGIN_WORD.search(word) for word in words)


def split_secrets(env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables to record, and the secrets, which must never be."""
    for name, value in env.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise ShepherdError(
                f"{name!r} is not a variable name.", hint="Use letters, digits and underscores in env."
            )
        if not isinstance(value, str) or "\0" in value or len(os.fsencode(value)) > _MAX_VARIABLE:
            raise ShepherdError(f"env[{name!r}] must be a string of up to {_MAX_VARIABLE} bytes without NUL.")
    secrets = {name: value for name, value in env.items() if is_secret(name, value)}
    return {name: value for name, value in env.items() if name not in secrets}, secrets


def is_own_shell(argv: list[str]) -> bool:
    """Whether a process is a subshell of a command's shell, whose arguments say nothing of what it does."""
    return len(argv) == 3 and argv[2].startswith("__shepherd_save()")


def _translate(text: str, places: Mapping[str, str]) -> str:
    """A path, or a list of them such as PATH, with each of `places` replaced by its counterpart."""
    if not places:
        return text
    choices = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    return re.sub(f"(?<![^:])(?:{choices})(?![^/:])", lambda match: places[match[0]], text)


def host_shell(config: BackendConfig, places: Mapping[str, str], settings: Mapping[str, str]) -> Shell:
    """`settings` has the variables that name the copies of the user's settings, such as GIT_CONFIG_SYSTEM."""
    bash = shutil.which("bash", path="/usr/bin:/bin:/usr/local/bin") or shutil.which("bash")
    if bash is None:
        raise SandboxUnavailable("Commands run in bash, which is not installed.", hint="Install it.")
    layout = config.layout
    own = {**_UNATTENDED, **settings, "HOME": layout.home, "TMPDIR": "/tmp"}
    if places:  # Git must not find the real project's repository, above the store.
        own["GIT_CEILING_DIRECTORIES"] = os.path.dirname(places[layout.work_tree])
        places = {
            **{alias: _translate(real, places) for alias, real in layout.aliases.items()},
            **places,
            **{own[name]: own[name] for name in (*settings, "GIT_CEILING_DIRECTORIES")},
        }
    return Shell(config, bash, layout.project, {"PATH": os.defpath, **toolchains.variables(), **own}, places)


def image_shell(
    config: BackendConfig, bash: str, image: Settings, more: Mapping[str, str], *, has_users: bool
) -> Shell:
    """A shell with none of the host's variables. `has_users` says whether the sandbox has several users."""
    defaults = {"PATH": _IMAGE_PATH, "HOME": image.account.home, **_UNATTENDED, **more, **image.env}
    return Shell(config, bash, image.workdir, defaults, {}, image.account if has_users else None)


class Shell:
    """Starts bash in a recorded state, and reads the state that it ends in.

    `places` maps the paths that commits hold to where those directories really are, if the two differ.
    """

    def __init__(
        self,
        config: BackendConfig,
        bash: str,
        project: str,
        defaults: Mapping[str, str],
        places: Mapping[str, str],
        account: Account | None = None,
    ) -> None:
        self.bash = bash
        self.project = project
        self._account = account
        self._to_real = places
        self._to_recorded = {
            real: place for place, real in places.items()
        }  # An alias gives way to the real path.
        self._limit = f"ulimit -f {config.limits.file_size >> 10} 2>/dev/null"
        translated = {
            name: _translate(value, places)
            for name, value in {**defaults, "SHEPHERD_PROJECT": project}.items()
        }
        self._defaults = {**translated, **(proxy_variables() if config.allow else {}), **config.secrets}
        self.parse = lru_cache(maxsize=16)(self._parse)

    def credentials(self, account: Account | None) -> Credentials | None:
        """The ids to run a command of this user with, by default the image's user. None if no switch is needed."""
        if self._account is None:
            return None
        user = account or self._account
        return (user.uid, user.gid, user.groups) if user.owner or user.groups else None

    def _environment(self, changes: Mapping[str, str | None]) -> dict[str, str]:
        translated = {name: value and _translate(value, self._to_real) for name, value in changes.items()}
        return {name: value for name, value in {**self._defaults, **translated}.items() if value is not None}

    def _path(self, recorded: str) -> str:
        return shlex.quote(_translate(os.path.normpath(os.path.join(self.project, recorded)), self._to_real))

    def launch(self, state: ShellState) -> tuple[list[str], dict[str, str]]:
        """The arguments and environment of a bash that reads its command from one descriptor."""
        env = self._environment(state.env)
        previous = (
            f"OLDPWD={shlex.quote(env['OLDPWD'])}" if "OLDPWD" in env else "unset OLDPWD; export OLDPWD"
        )
        enter = f"{self._limit}; cd {self._path(state.cwd)} 2>/dev/null || cd {self._path('.')} 2>/dev/null; {previous}"
        return [
            "bash",
            "-c",
            _SCRIPT.format(gate=GATE_FD, command=COMMAND_FD, state=STATE_FD, enter=enter),
        ], env

    def standby(self, state: ShellState) -> Launch | None:
        """How to start a shell ahead of its command. None if its start may depend on the branch's files."""
        names = (*state.env, *(name for name in self._defaults if name != "LD_LIBRARY_PATH"))
        if any(name.startswith("LD_") or name in ("BASH_ENV", "LOCPATH") for name in names):
            return None
        (argv, env), account = self.launch(state), self.credentials(None)
        return {
            "shell": self.bash,
            "argv": argv,
            "env": env,
            "stdin": b"",
            "terminal": None,
            "account": account,
        }

    def relaunch(self, process: Process, old_pid: int) -> Restart:
        """How to start a bash that turns into a recorded process."""
        outputs = "".join(
            f"exec {n}>>{self._path(path)}; " for n, path in enumerate(process.outputs, 1) if path
        )
        script = f'{self._limit}; {outputs}cd {self._path(process.cwd)} && exec -- "$@"'
        words = [_translate(word, self._to_real) for word in process.argv]
        ids = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", process.user)
        account = self.credentials(Account(int(ids[1]), int(ids[2])) if ids else None)
        return {
            "old_pid": old_pid,
            "argv": ["bash", "-c", script, "bash", *words],
            "env": self._environment(process.env),
            "ports": process.ports,
            "account": account,
        }

    def recorded_user(self, user: str) -> str:
        own = self._account
        return user if own and user != f"{own.uid}:{own.gid}" else ""

    def inward(self, path: str) -> str:
        return _translate(path, self._to_recorded)

    def recorded_directory(self, path: str) -> str:
        path = _translate(
            self._defaults["HOME"] + path[1:] if path.startswith("~") else path, self._to_recorded
        )
        return os.path.relpath(path, self.project) if is_within(path, self.project) else path

    def _changes(self, env: Mapping[str, str]) -> dict[str, str | None]:
        return {
            name: _translate(env[name], self._to_recorded) if name in env else None
            for name in sorted((env.keys() | self._defaults.keys()) - _BASH_OWN)
            if env.get(name) != self._defaults.get(name)
        }

    def recorded_process(self, info: ProcessInfo) -> Process:
        argv = tuple(_translate(word, self._to_recorded) for word in info["argv"])
        outputs: tuple[str, ...] = ()
        if any(info["files"]):
            outputs = tuple(self.recorded_directory(path) if path else "" for path in info["files"])
        return Process(argv, self.recorded_directory(info["cwd"]), self._changes(info["env"]), outputs)

    def _parse(self, report: bytes) -> tuple[ShellState | None, str, tuple[str, ...]]:
        """The state in a shell's last report (None if it made none), its jobs, and what could not be kept."""
        parts = report.split(b"\0")
        if len(parts) < 4:
            return None, "", ()
        env: dict[str, str] = {}
        skipped = []
        room = _MAX_ENVIRONMENT
        for _, raw_name, plain, escaped in _DECLARATION.findall(parts[-2]):
            value = re.sub(rb'\\([$`"\\])', rb"\1", plain) if plain else _unescape(escaped)
            name = raw_name.decode()
            if name in _BASH_OWN or b"\0" in value:
                continue
            if len(value) > min(room, _MAX_VARIABLE):
                skipped.append(f"${name} (too long)")
                continue
            room -= len(name) + len(value) + 10
            env[name] = os.fsdecode(value)
        cwd = os.fsdecode(parts[-3][:4096])
        state = ShellState(self.recorded_directory(cwd) if cwd else ".", self._changes(env))
        return state, os.fsdecode(parts[-1][:_MAX_VARIABLE]), tuple(skipped)


def _unescape(text: bytes) -> bytes:
    def character(match: re.Match[bytes]) -> bytes:
        octal, other = match.groups()
        return bytes([int(octal, 8) & 255 if octal else _C_ESCAPES.get(other[0], other[0])])

    return re.sub(rb"\\(?:([0-7]{1,3})|(.))", character, text, flags=re.S)
