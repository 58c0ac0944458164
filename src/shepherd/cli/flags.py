"""The flags that several commands share, and the functions that declare a flag."""

from __future__ import annotations

from argparse import ArgumentTypeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Argument = tuple[tuple[str, ...], dict[str, Any]]
    """The positional and the keyword arguments of argparse's `add_argument`."""


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def duration(text: str) -> int:
    unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(text[-1:])
    number = text[:-1] if unit else text
    if not number.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a time such as 0, 90s, 30m, 12h or 14d")
    return int(number[:12]) * (unit or 1)


def seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return duration(text)


def json_object(text: str) -> dict[str, Any]:
    import json

    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r:.80} is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise ArgumentTypeError(f'{text!r:.80} is not a JSON object such as \'{{"service_tier": "flex"}}\'')
    return found


def value(name: str, metavar: str, help: str, **more: object) -> Argument:
    """An argument that takes a value. `name` may list several spellings, as in "-o --output"."""
    return tuple(name.split()), {"metavar": metavar, "help": help, **more}


def flag(name: str, help: str, **more: object) -> Argument:
    """An option that takes no value."""
    return tuple(name.split()), {"action": "store_true", "help": help, **more}


BRANCH = value("branch", "BRANCH", "the branch")
NEW_BRANCH = value("branch", "BRANCH", "a name for the new branch")
REF = value("ref", "REF", "a branch, a commit id or BRANCH@N")
JSON = flag("--json", "print JSON")
MODEL = value(
    "--model", "M", "as in anthropic:NAME or openai:NAME (default: the branch's, or $SHEPHERD_MODEL)"
)
NAME = value("--name", "BRANCH", "the branch to create, or an existing one to continue")
WORDS = value("words", "CMD", "the command, after --; a single word is a bash script", nargs="+")
AGENT_HELP = "claude, codex, mini-swe-agent, wrap:COMMAND or FILE.py:TASK (default: the built-in agent)"
AGENT = value("--agent", "A", AGENT_HELP)
NOTE = value("--note", "TEXT", "a message for the agent's next turn")
TIMEOUT = value("--timeout", "TIME", "the time limit, in seconds or as in 30m", type=seconds)
TASK = value("--task", "FILE.py:TASK", "the code to run, in place of the recorded task")
CONFLICT = value(
    "--on-conflict",
    "HOW",
    "keep the target's side (ours), take the other (theirs), or write markers (mark)",
    choices=("ours", "theirs", "mark"),
    default="raise",
)
BACKEND = value(
    "--backend", "NAME", "auto, overlay or portable (default: $SHEPHERD_BACKEND, or auto)", default="auto"
)
ENV = value("-e --env", "NAME[=VALUE]", "set a variable in the sandbox", action="append", default=[])
SANDBOX = (
    BACKEND,
    value(
        "--limit",
        "NAME=N",
        "memory, processes, output or file_size, as in memory=2G",
        action="append",
        default=[],
    ),
    value(
        "--allow",
        "HOST",
        "allow HTTP and HTTPS to this host, as in example.com, '*.example.com' or localhost:8080; the branch keeps it",
        action="append",
    ),
    flag("--no-allow", "take away the hosts that the branch has kept"),
    flag("--network", "allow outbound connections, but none to the host's loopback"),
    flag("--host-network", "share the host's network", action="store_const", const="host", dest="network"),
    value(
        "--processes",
        "HOW",
        "keep: background processes come back with their memory; restart: they start again",
        choices=("keep", "restart"),
        default="keep",
    ),
    value(
        "--pass-device",
        "PATH",
        "pass in a device such as /dev/dri or '/dev/nvidia*'",
        action="append",
        default=[],
    ),
    ENV,
    value("--secret", "NAME[=VALUE]", "the same, and never record it", action="append", default=[]),
)
IMAGE_MAP = value(
    "--image-map",
    "NAME=IMAGE",
    "use a local image for one of this name, after FROM too; * is a wildcard",
    action="append",
    default=[],
)
IMAGE = (
    value(
        "--image", "IMAGE", "run in a root directory, an OCI or Docker archive, a Dockerfile or a reference"
    ),
    IMAGE_MAP,
    flag("--no-project", "leave the current directory out of the image"),
)
SAMPLING = (
    value("--max-turns", "N", "stop, resumably, after this many model calls", type=count),
    value("--max-tokens", "N", "stop, resumably, after this many tokens", type=count),
    value("--context-window", "N", "the model's context in tokens, for the built-in agent", type=count),
    value("--max-output-tokens", "N", "the longest reply", type=count),
    value("--temperature", "T", "the sampling temperature", type=float),
    value("--seed", "N", "the sampling seed", type=int),
    value("--effort", "E", "the reasoning effort, as in low, medium or high"),
    value("--extra", "JSON", "more fields for each request; null removes one", type=json_object),
)
UNSET = value(
    "--unset", "OPTION", "take off a recorded option, as in temperature", action="append", default=[]
)
TEXT_MODE = flag(
    "--text-mode", "take commands from fenced blocks, for a model without tool calls", default=None
)
PROMPTING = (value("--system", "TEXT", "replace the system prompt"), TEXT_MODE)
SUPERVISING = (
    value("--supervisor", "M", "the supervising model (default: none; rules decide)"),
    value("--policy", "P", "rules, model, polling, none or FILE.py:TASK"),
    value("--check", "CMD", "a command that the merged work has to pass"),
)
RUNNING = (
    *SAMPLING,
    TIMEOUT,
    value("--max-cost", "DOLLARS", "stop, resumably, once this command has spent that much", type=float),
    flag("-q --quiet", "print only the result"),
    flag("--json", "print each commit as a line of JSON"),
    *SANDBOX,
)
"""What every command that runs one agent takes, apart from its model."""
EXECUTOR = (
    value("-j --jobs", "N", "runs at a time (default: one for each core)", type=count),
    value("--ray", "ADDRESS", "do the runs on this Ray cluster"),
)
ESTIMATE = flag("--estimate", "only print a guess at what the models would cost")
CHECK = value("--check", "CMD", "a command that exits with 0 when all is well", required=True)
