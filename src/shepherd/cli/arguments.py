"""The commands and their flags. Nothing heavy is imported here, so `--help` is quick."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter

from shepherd import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Argument = tuple[tuple[str, ...], dict[str, Any]]

_EPILOG = """\
REF is a branch, a unique prefix of a commit id, or BRANCH@N (step N; @0 is the first, @-1 the last).
Start with `shepherd demo`. `shepherd COMMAND --help` describes a command."""


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _time(text: str) -> int:
    unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(text[-1:])
    if not (number := text[:-1] if unit else text).isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a time such as 0, 90s, 30m, 12h or 14d")
    return int(number[:12]) * (unit or 1)


def _value(name: str, metavar: str, help: str, **more: object) -> Argument:
    return tuple(name.split()), {"metavar": metavar, "help": help, **more}


def _flag(name: str, help: str, **more: object) -> Argument:
    return tuple(name.split()), {"action": "store_true", "help": help, **more}


_BRANCH = _value("branch", "BRANCH", "the branch")
_NEW_BRANCH = _value("branch", "BRANCH", "a name for the new branch")
_REF = _value("ref", "REF", "a branch, a commit id or BRANCH@N")
_JSON = _flag("--json", "print JSON")
_MODEL = _value(
    "--model", "M", "as in anthropic:NAME or openai:NAME (default: the branch's, or $SHEPHERD_MODEL)"
)
_NOTE = _value("--note", "TEXT", "a message for the agent's next turn")
_TIMEOUT = _value("--timeout", "SECONDS", "the time limit", type=float)
_TASK = _value("--task", "FILE.py:TASK", "the code to run, in place of the recorded task")
_CONFLICT = _value(
    "--on-conflict",
    "HOW",
    "keep the target's side (ours), take the other (theirs), or write markers (mark)",
    choices=("ours", "theirs", "mark"),
    default="raise",
)
_BACKEND = _value(
    "--backend", "NAME", "auto, overlay or portable (default: $SHEPHERD_BACKEND, or auto)", default="auto"
)
_SANDBOX = (
    _BACKEND,
    _value(
        "--limit",
        "NAME=N",
        "memory, processes, output or file_size, as in memory=2G",
        action="append",
        default=[],
    ),
    _flag("--network", "allow outbound connections, but none to the host's loopback"),
    _flag("--host-network", "share the host's network", action="store_const", const="host", dest="network"),
    _value("-e --env", "NAME[=VALUE]", "set a variable in the sandbox", action="append", default=[]),
)
_IMAGE_MAP = _value(
    "--image-map",
    "NAME=IMAGE",
    "use a local image for one of this name, after FROM too; * is a wildcard",
    action="append",
    default=[],
)
_IMAGE = (
    _value(
        "--image", "IMAGE", "run in a root directory, an OCI or Docker archive, a Dockerfile or a reference"
    ),
    _IMAGE_MAP,
    _flag("--no-project", "leave the current directory out of the image"),
)
_SAMPLING = (
    _MODEL,
    _value("--max-turns", "N", "stop, resumably, after this many model calls", type=_count),
    _value("--max-tokens", "N", "stop, resumably, after this many tokens", type=_count),
    _value("--max-output-tokens", "N", "the longest reply", type=_count),
    _value("--temperature", "T", "the sampling temperature", type=float),
    _value("--seed", "N", "the sampling seed", type=int),
)
_PROMPTING = (
    _value("--system", "TEXT", "replace the system prompt"),
    _flag("--text-mode", "take commands from fenced blocks, for a model without tool calls", default=None),
)
_SUPERVISING = (
    _value("--supervisor", "M", "the supervising model (default: none; rules decide)"),
    _value("--policy", "P", "rules, model, polling, none or FILE.py:TASK"),
    _value("--check", "CMD", "a command that the merged work has to pass"),
)
_AGENT = (
    *_SAMPLING,
    _TIMEOUT,
    _flag("-q --quiet", "print only the result"),
    _flag("--json", "print each commit as a line of JSON"),
    *_SANDBOX,
)

# name: the module that implements it, its summary, and its arguments
COMMANDS: dict[str, tuple[Any, ...]] = {
    "demo": (
        "demo",
        "watch a meta-agent rescue a bad edit; needs no key or network",
        _value("--keep", "DIR", "build the demo's project in this new directory, and keep it"),
    ),
    "doctor": ("doctor", "check that this host can run sandboxes", _JSON),
    "run": (
        "running",
        "run an agent on a new branch of the current directory",
        _value("what", "PROMPT", "what the agent is to do, or FILE.py:TASK"),
        _value("--arg", "NAME=VALUE", "an argument of the task: text, or JSON", action="append", default=[]),
        _value("--name", "BRANCH", "the branch to create, or an existing one to continue"),
        *_PROMPTING,
        *_IMAGE,
        *_AGENT,
    ),
    "resume": (
        "running",
        "carry on a branch's unfinished task",
        _BRANCH,
        _NOTE,
        _TASK,
        _value(
            "--unknown", "HOW", "retry or skip a tool call whose outcome was lost", choices=("retry", "skip")
        ),
        *_AGENT,
    ),
    "replay": (
        "running",
        "check a run against its record offline, or try an edit of it",
        _REF,
        _TASK,
        _flag("--reuse", "after the first difference, still reuse effects whose inputs are unchanged"),
        _flag("--approve", "allow irreversible tools to run again"),
        _value("--name", "BRANCH", "a name for the new branch"),
        *_AGENT,
    ),
    "new": (
        "branching",
        "make a branch of the current directory",
        _NEW_BRANCH,
        _MODEL,
        *_IMAGE,
        _BACKEND,
        _SANDBOX[-1],
        _JSON,
    ),
    "exec": (
        "commands",
        "run a command on a branch, and record it",
        _BRANCH,
        _value("words", "CMD", "the command, after --; a single word is a bash script", nargs="+"),
        _TIMEOUT,
        *_SANDBOX,
    ),
    "shell": ("commands", "open a shell on a branch or at a commit", _REF, *_SANDBOX),
    "ls": ("reading", "list the branches", _JSON),
    "log": (
        "reading",
        "draw the history of a branch, or of all of them",
        _value("ref", "REF", "default: every branch", nargs="?"),
        _value("-n", "N", "show only the last N commits", type=_count, dest="last"),
        _flag("-f --follow", "keep printing new commits, until Ctrl-C or the branch is discarded"),
        _flag("--json", "print one object a line, oldest first"),
    ),
    "show": (
        "reading",
        "show a commit, or with REF:PATH one of its files",
        _REF,
        _flag("--messages", "show the conversation up to the commit"),
        _JSON,
    ),
    "diff": (
        "reading",
        "show a branch's changes, or those from one commit to another",
        _REF,
        _value("to", "REF", "the later commit", nargs="?"),
        _flag("--name-status", "list the paths only"),
        _flag("--ignored", "include .git, ignored paths and caches"),
        _JSON,
    ),
    "fork": ("branching", "make a branch at any commit", _REF, _NEW_BRANCH, _MODEL, _NOTE, _JSON),
    "revert": ("branching", "move a branch's files, shell and agent to a commit", _BRANCH, _REF, _JSON),
    "discard": ("branching", "drop a branch; its commits stay readable", _BRANCH, _JSON),
    "merge": (
        "branching",
        "merge one branch into another",
        _REF,
        _value("--into", "BRANCH", "the branch that takes the changes", required=True),
        _CONFLICT,
        _JSON,
    ),
    "apply": (
        "branching",
        "merge a branch's changes into the real directory",
        _BRANCH,
        _flag("--undo", "take back the latest apply"),
        _flag("--ignored", "write ignored paths too"),
        _CONFLICT,
        _JSON,
    ),
    "bisect": (
        "branching",
        "find the first step at which a check fails",
        _REF,
        _value("--check", "CMD", "a command that exits with 0 when all is well", required=True),
        _value("--good", "REF", "an earlier step at which it passes (default: the first)"),
        _TIMEOUT,
        _JSON,
        *_SANDBOX,
    ),
    "supervise": (
        "supervising",
        "run several agents at once, and bring their work to a merged, passing result",
        _value("features", "PROMPT", "what each worker is to do; two or more", nargs="+"),
        _value("--name", "BRANCH", "the branch to create, or an existing one to continue"),
        _value("--agent", "FILE.py:TASK", "the workers' task (default: the built-in agent)"),
        *_SUPERVISING,
        _value("--max-cost", "DOLLARS", "the most that the supervising model may spend", type=float),
        *_IMAGE,
        *_PROMPTING,
        *_SAMPLING,
        _flag("-q --quiet", "print only the report"),
        _JSON,
        *_SANDBOX,
    ),
    "eval": (
        "evaluating",
        "score an agent on a suite of tasks, or carry on doing so",
        _value(
            "suite",
            "FORMAT",
            "harbor, as in Terminal-Bench 2, or cooperbench",
            choices=("harbor", "cooperbench"),
        ),
        _value("tasks", "DIR", "a task, or a directory of them"),
        _value("--agent", "A", "oracle, nop or FILE.py:TASK (default: the built-in agent)"),
        _value("-k --attempts", "N", "trials of each task (default: 1)", type=_count, default=1),
        _value("-j --jobs", "N", "trials at a time (default: one for each core)", type=_count),
        _value("--name", "NAME", "what the trials' branches start with; a new one evaluates afresh"),
        _value("--image", "IMAGE", "run every task in this image, in place of its own"),
        _IMAGE_MAP,
        _flag("--build", "build a task's Dockerfile even if it names a ready image"),
        _value("--only", "PATTERN", "evaluate only the tasks whose names match", action="append"),
        _value(
            "--setting",
            "S",
            "for cooperbench: solo, parallel, coop or supervised (default: each in turn)",
            choices=("solo", "parallel", "coop", "supervised"),
            action="append",
        ),
        _value("--pairs", "WHICH", "for cooperbench: all (the default), conflicting, lite or flash"),
        _value("--rule", "VERSION", "for cooperbench: score as 0.0.29 (the default) or 0.0.14 does"),
        *_SUPERVISING,
        _value("--ray", "ADDRESS", "run the trials on this Ray cluster"),
        *_PROMPTING,
        *_SAMPLING,
        _JSON,
        *_SANDBOX,
    ),
    "fsck": ("upkeep", "check that every commit is whole", _JSON),
    "gc": (
        "upkeep",
        "prune what no branch needs, and show the disk use",
        _value(
            "--grace",
            "TIME",
            "spare what was made or dropped this recently (default: 14d)",
            type=_time,
            default="14d",
        ),
        _flag("--cache", "empty the cache too; it is rebuilt as needed"),
        _flag("--dry-run", "only report"),
        _JSON,
    ),
    "export": (
        "upkeep",
        "write a branch's history to a file",
        _REF,
        _value("--format", "F", "bundle, for `shepherd import`", choices=("bundle",), default="bundle"),
        _value("-o --output", "FILE", "default: standard output"),
        _value("--base", "REF", "leave out what the receiver has already", action="append", default=[]),
    ),
    "import": (
        "upkeep",
        "verify a bundle, and add its branch",
        _value("file", "FILE", "the bundle, or - for standard input"),
        _value("--name", "BRANCH", "default: the name that it had"),
        _JSON,
    ),
}


def parse(argv: list[str]) -> Namespace:
    parser = ArgumentParser(
        prog="shepherd",
        description="Record an agent, fork it at any step, and carry on.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shepherd {__version__}")
    parser.add_argument("-C", dest="directory", metavar="DIR", help="work as if started in this directory")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands", prog="shepherd")
    # argparse drops every `--`, but those after the first belong to the command that `exec` runs.
    split = argv.index("--") if "--" in argv and "exec" in argv[: argv.index("--")] else len(argv)
    own, words = argv[:split], argv[split + 1 :]
    for name, (module, summary, *arguments) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        command.set_defaults(module=module)
        for names, settings in arguments if name in own else ():
            command.add_argument(*names, **settings)
    args = parser.parse_args([*own, "--", "CMD"] if words else own)
    if words:
        args.words = [*getattr(args, "words", ())][:-1] + words
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    return args
