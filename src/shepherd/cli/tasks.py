"""From what the user typed to a task."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from typing import Any

from shepherd.engine import code
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime.agent.task import prompted_agent
from shepherd.runtime.task import Task, as_task
from shepherd.runtime.wrapped.task import wrap
from shepherd.trace import codec

_TASK_IN_FILE = re.compile(r"(.+\.py):([^\W\d][\w.]*)")
_OPTIONS = (
    "system",
    "text_mode",
    "context_window",
    "max_turns",
    "max_tokens",
    "max_output_tokens",
    "temperature",
    "seed",
    "effort",
    "extra",
    "timeout",
)
_UNATTENDED = {
    "claude": 'claude -p --dangerously-skip-permissions -- "$SHEPHERD_TASK"',
    "codex": 'codex exec --dangerously-bypass-approvals-and-sandbox --skip-git-repo-check -- "$SHEPHERD_TASK"',
}
"""Nobody is there to approve a command, so these rely on Shepherd's sandbox."""


def from_file(spec: str, what: str = "function") -> Any:
    if not (parts := _TASK_IN_FILE.fullmatch(spec)):
        raise InvalidValue(f"{spec!r} names no {what}.", hint=f"Write it as FILE.py:{what.upper()}.")
    file, attribute = parts.groups()
    if not os.path.isfile(file):
        raise ShepherdError(f"There is no file {file}.", hint="Give its path from the current directory.")
    module = code.load_file(file)
    if not hasattr(module, attribute):
        tasks = ", ".join(name for name, value in vars(module).items() if isinstance(value, Task))
        advice = f"Its tasks are: {tasks}." if tasks else "Define one with @sp.task."
        raise ShepherdError(
            f"There is no {what} {attribute} in {file}. {advice if what == 'task' else 'Define it.'}"
        )
    return getattr(module, attribute)


def load_task_file(spec: str) -> Task:
    return as_task(from_file(spec, "task"))


def named_task(text: str | None) -> Task | str | None:
    """Load the task that FILE.py:TASK names. Any other text is returned as it is, for the caller to look up."""
    return load_task_file(text) if text and _TASK_IN_FILE.fullmatch(text) else text


def _argument(task: Task, given: str) -> tuple[str, Any]:
    """Parse one --arg: as text for a `str` parameter, as a task for a `Task`, and otherwise as JSON if it can be."""
    name, equals, text = given.partition("=")
    if not equals or name not in task.signature.parameters:
        names = ", ".join(task.signature.parameters) or "none"
        raise InvalidValue(
            f"Cannot use --arg {given}.", hint=f"Write NAME=VALUE; the names that {task.name} takes: {names}."
        )
    kind = task.signature.parameters[name]
    if kind.annotation is Task:
        return name, load_task_file(text)
    try:
        return name, text if kind.annotation in (str, str | None) else codec.decode(text.encode())
    except ValueError:
        return name, text


def task_options(args: Namespace) -> Any:
    return {name: value for name in _OPTIONS if (value := getattr(args, name, None)) is not None}


def agent_named(name: str | None) -> Task:
    if name is None:
        return prompted_agent()
    if name in _UNATTENDED:
        return wrap(_UNATTENDED[name])
    if name.startswith("wrap:"):
        return wrap(name.removeprefix("wrap:"))
    if name == "mini-swe-agent":
        from shepherd.bridges.mini import mini_swe_agent

        return mini_swe_agent
    if _TASK_IN_FILE.fullmatch(name):
        return load_task_file(name)
    raise InvalidValue(
        f"{name!r} names no agent.", hint="Write claude, codex, mini-swe-agent, FILE.py:TASK or wrap:COMMAND."
    )


def agent_of(args: Namespace) -> Task:
    """The agent that --agent names, with the options of the other flags."""
    return agent_named(args.agent).options(**task_options(args))


def task_to_run(args: Namespace) -> Task:
    is_file = " " not in args.what or os.path.isfile(args.what.rpartition(":")[0])
    if _TASK_IN_FILE.fullmatch(args.what) and is_file and args.agent is None:
        task = load_task_file(args.what)
        task = task.bind(**dict(_argument(task, given) for given in args.arg))
        task.signature.decode({}, task.arguments)
        return task.options(**task_options(args))
    if args.arg or not args.what.strip():
        raise InvalidValue("Give a prompt that says what to do, or FILE.py:TASK with its --arg values.")
    return agent_of(args).bind(args.what)
