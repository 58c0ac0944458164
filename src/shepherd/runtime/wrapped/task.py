"""`sp.wrap`: a command as a task."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shepherd.engine.run import current_context
from shepherd.errors import AgentFailed, InvalidValue
from shepherd.models import registry
from shepherd.runtime.agent.task import task as as_a_task
from shepherd.runtime.conversation import upcoming_notes
from shepherd.runtime.effects import script_of
from shepherd.runtime.task import Task
from shepherd.trace.events import WrapIntent, WrapOutcome

_LONGEST_TASK = 120_000
"""The kernel's limit on a variable is a little above this."""


@as_a_task
async def wrapped(command: list[str], task: str = "") -> str:
    """Run a program that calls a model, and give what it printed."""
    from shepherd.runtime.wrapped.process import run_agent  # Only now, as aiohttp is slow to import.

    context = current_context()
    assert context is not None
    if own := sorted(context.options.keys() & {"system", "examples", "tools"}):
        raise InvalidValue(
            f"A wrapped agent has its own prompt and tools, so {own[0]} cannot be set.", hint="Leave it out."
        )
    if "\0" in task or len(task.encode(errors="replace")) > _LONGEST_TASK:
        raise InvalidValue(
            "The task is too long for a variable, or holds a NUL.", hint="Put it in a file, and name that."
        )
    model = registry.name_of(context.options.get("model") or context.run.branch.policy.named)
    reopening = False
    while True:
        intent = WrapIntent(script_of(command), model)
        act = partial(run_agent, task, reopening)
        step = await context.run.perform(context, intent, act, seconds=context.options.get("timeout"))
        done = step.outcome(WrapOutcome)
        if done.exit_code:
            last = done.stderr.strip().rpartition("\n")[2][:300]
            raise AgentFailed(f"The agent ended with status {done.exit_code}. {last}".strip(), done.exit_code)
        notes, is_recorded = await upcoming_notes(context)
        reopening = (is_recorded or bool(notes)) and bool(step.result.info.get("replies"))
        if not reopening:
            return done.stdout


def wrap(command: str | Sequence[str]) -> Task:
    """A task that runs an agent's command in the sandbox, and records its model calls.

    A string is a bash script. The task takes one optional argument, which the command finds in $SHEPHERD_TASK.
    """
    words = [command] if isinstance(command, str) else list(command) if isinstance(command, Sequence) else []
    if not all(isinstance(word, str) and "\0" not in word for word in words) or not "".join(words).strip():
        raise InvalidValue(
            f"{command!r:.80} is not a command.", hint="Give a bash script, or a list of words."
        )
    return wrapped.bind(words)
