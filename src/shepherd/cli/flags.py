"""The flags that several commands share. A command's own flags are declared beside it."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError
from argparse import _ActionsContainer as Container
from typing import Any

AGENT_HELP = "claude, codex, mini-swe-agent, wrap:COMMAND or FILE.py:TASK (default: the built-in agent)"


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
    import json  # Only now, as most commands start sooner without it.

    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r:.80} is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise ArgumentTypeError(f'{text!r:.80} is not a JSON object such as \'{{"service_tier": "flex"}}\'')
    return found


def add_branch(parser: ArgumentParser) -> None:
    parser.add_argument("branch", metavar="BRANCH", help="the branch")


def add_new_branch(parser: ArgumentParser) -> None:
    parser.add_argument("branch", metavar="BRANCH", help="a name for the new branch")


def add_ref(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="a branch, a commit id, BRANCH@N or BRANCH@tN")


def add_words(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="CMD", nargs="+", help="the command, after --; a single word is a bash script"
    )


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="M",
        help="as in anthropic:NAME or openai:NAME (default: the branch's, or $SHEPHERD_MODEL)",
    )


def add_name(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--name", metavar="BRANCH", help="the branch to create, or an existing one to continue"
    )


def add_agent(parser: ArgumentParser) -> None:
    parser.add_argument("--agent", metavar="A", help=AGENT_HELP)


def add_note(parser: ArgumentParser) -> None:
    parser.add_argument("--note", metavar="TEXT", help="a message for the agent's next turn")


def add_timeout(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", metavar="TIME", type=seconds, help="the time limit, in seconds or as in 30m"
    )


def add_task(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--task", metavar="FILE.py:TASK", help="the code to run, in place of the recorded task"
    )


def add_unset(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--unset",
        metavar="OPTION",
        action="append",
        default=[],
        help="take off a recorded option, as in temperature",
    )


def add_estimate(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--estimate", action="store_true", help="only print a guess at what the models would cost"
    )


def add_on_conflict(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--on-conflict",
        metavar="HOW",
        choices=("ours", "theirs", "mark"),
        default="raise",
        help="keep the target's side (ours), take the other (theirs), or write markers (mark)",
    )


def add_backend(parser: Container) -> None:
    parser.add_argument(
        "--backend",
        metavar="NAME",
        default="auto",
        help="auto, overlay or portable (default: $SHEPHERD_BACKEND, or auto)",
    )


def add_env(parser: Container) -> None:
    parser.add_argument(
        "-e",
        "--env",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="set a variable in the sandbox",
    )


def add_sandbox(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the sandbox")
    add_backend(group)
    group.add_argument(
        "--limit",
        metavar="NAME=N",
        action="append",
        default=[],
        help="memory, processes, output or file_size, as in memory=2G",
    )
    group.add_argument(
        "--allow",
        metavar="HOST",
        action="append",
        help="allow HTTP and HTTPS to this host, as in example.com, '*.example.com' or localhost:8080; "
        "the branch keeps it",
    )
    group.add_argument("--no-allow", action="store_true", help="take away the hosts that the branch has kept")
    group.add_argument(
        "--network", action="store_true", help="allow outbound connections, but none to the host's loopback"
    )
    group.add_argument(
        "--host-network", action="store_const", const="host", dest="network", help="share the host's network"
    )
    group.add_argument(
        "--processes",
        metavar="HOW",
        choices=("keep", "restart"),
        default="keep",
        help="keep: background processes come back with their memory; restart: they start again",
    )
    group.add_argument(
        "--pass-device",
        metavar="PATH",
        action="append",
        default=[],
        help="pass in a device such as /dev/dri or '/dev/nvidia*'",
    )
    add_env(group)
    group.add_argument(
        "--secret", metavar="NAME[=VALUE]", action="append", default=[], help="the same, and never record it"
    )


def add_image_map(parser: Container) -> None:
    parser.add_argument(
        "--image-map",
        metavar="NAME=IMAGE",
        action="append",
        default=[],
        help="use a local image for one of this name, after FROM too; * is a wildcard",
    )


def add_image(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the image")
    group.add_argument(
        "--image",
        metavar="IMAGE",
        help="run in a root directory, an OCI or Docker archive, a Dockerfile or a reference",
    )
    add_image_map(group)
    group.add_argument(
        "--no-project", action="store_true", help="leave the current directory out of the image"
    )


def add_harbor_image(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--image", metavar="IMAGE", help="run every Harbor task in this image, in place of its own"
    )
    add_image_map(parser)


def add_sampling(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the model's limits and settings")
    group.add_argument(
        "--max-turns", metavar="N", type=count, help="stop, resumably, after this many model calls"
    )
    group.add_argument(
        "--max-tokens", metavar="N", type=count, help="stop, resumably, after this many tokens"
    )
    group.add_argument(
        "--context-window",
        metavar="N",
        type=count,
        help="the model's context in tokens, for the built-in agent",
    )
    group.add_argument("--max-output-tokens", metavar="N", type=count, help="the longest reply")
    group.add_argument("--temperature", metavar="T", type=float, help="the sampling temperature")
    group.add_argument("--seed", metavar="N", type=int, help="the sampling seed")
    group.add_argument("--effort", metavar="E", help="the reasoning effort, as in low, medium or high")
    group.add_argument(
        "--extra", metavar="JSON", type=json_object, help="more fields for each request; null removes one"
    )


def add_text_mode(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--text-mode",
        action="store_true",
        default=None,
        help="take commands from fenced blocks, for a model without tool calls",
    )


def add_prompting(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="replace the system prompt")
    add_text_mode(parser)


def add_supervising(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the supervisor")
    group.add_argument(
        "--supervisor", metavar="M", help="the supervising model (default: none; rules decide)"
    )
    group.add_argument("--policy", metavar="P", help="rules, model, polling, none or FILE.py:TASK")
    group.add_argument("--check", metavar="CMD", help="a command that the merged work has to pass")


def add_running(parser: ArgumentParser) -> None:
    """What every command that runs one agent takes, apart from its model."""
    add_timeout(parser)
    parser.add_argument(
        "--max-cost",
        metavar="DOLLARS",
        type=float,
        help="stop, resumably, once this command has spent that much",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the result")
    parser.add_argument("--json", action="store_true", help="print each commit as a line of JSON")
    add_sampling(parser)
    add_sandbox(parser)


def add_executor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-j", "--jobs", metavar="N", type=count, help="runs at a time (default: one for each core)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="do the runs on this Ray cluster")
