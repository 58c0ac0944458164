"""Performing commands, reads, writes, edits and sleeps."""

from __future__ import annotations

import asyncio
import os
import shlex
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from shepherd.engine.run import Step, TaskContext
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.sandbox.protocol import Job
from shepherd.trace import events, images, textfiles
from shepherd.trace.commits import ShellState, State
from shepherd.trace.events import Intent
from shepherd.trace.images import ROOT, Account
from shepherd.trace.layout import HOME, PROJECT, TMP
from shepherd.workspace.branch import LiveBranch

AnIntent = TypeVar("AnIntent", bound=Intent)

_PLACES = {PROJECT: "$SHEPHERD_PROJECT", TMP: "$TMPDIR", HOME: "$HOME", ROOT: ""}


def script_of(words: Sequence[str]) -> str:
    """A single word is a bash script."""
    return words[0] if len(words) == 1 else shlex.join(words)


def shell_intent(command: str, timeout: float | None, user: str | None = None) -> events.ShellIntent:
    if not isinstance(command, str) or "\0" in command:
        raise InvalidValue(f"{command!r:.80} is not a command.", hint="Give a string without NUL characters.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidValue(
            f"The timeout cannot be {timeout!r}.", hint="Give seconds above 0, or None for no limit."
        )
    if not isinstance(user, str | None):
        raise InvalidValue(
            f"The user cannot be {user!r}.", hint='Give a name or number as text, as in "root" or "1000".'
        )
    return events.ShellIntent(command, None if timeout in (None, float("inf")) else float(timeout or 0), user)


def sleep_intent(seconds: float) -> events.SleepIntent:
    if not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
        raise InvalidValue(f"Cannot sleep for {seconds!r}.", hint="Give a number of seconds from 0 up.")
    return events.SleepIntent(float(seconds))


def check(intent: object) -> None:
    if type(intent) not in _ACTS:
        raise InvalidValue(
            f"{intent!r:.80} is not an effect that can be emitted.",
            hint="Give a shell, read, write, edit or model intent, or the call of a tool.",
        )


async def perform(
    context: TaskContext, intent: AnIntent, *, seconds: float | None = None, **unrecorded: Any
) -> Step[AnIntent]:
    """A command can be given what else a `Job` has, such as a console or secrets."""
    act: Any = partial(_shell, **unrecorded) if unrecorded else _ACTS[type(intent)]
    return await context.run.perform(context, intent, act, seconds=seconds)


def content(branch: LiveBranch, outcome: events.ReadOutcome) -> bytes:
    return branch.store.graph.objects.get_file(bytes.fromhex(outcome.blob), outcome.size)


def _apart(branch: LiveBranch, user: str) -> tuple[Account | None, ShellState]:
    """Who that is, and their shell: it has the variables that the branch was opened with, and none set since."""
    graph, top = branch.store.graph, branch.head.root
    env = {**branch.first.shell.env, **branch.session.env}
    if not user:
        return None, ShellState(env=env)
    if (image := images.settings_of(graph.trees, top)) is None:
        raise InvalidValue(f"Only an image has other users, such as {user}.", hint="Open one with image=.")
    account = images.account(graph.trees, top, user)
    return account, ShellState(env={"HOME": image.env.get("HOME", account.home), **env})


async def _shell(step: Step[events.ShellIntent], **unrecorded: Any) -> None:
    branch, intent = step.branch, shell_intent(step.intent.command, step.intent.timeout, step.intent.user)
    async with branch.files:
        if step.run.reuse(step):
            return
        account, fresh_shell = (None, None) if intent.user is None else _apart(branch, intent.user)
        done = await branch.execute(
            Job(intent.command, intent.timeout, account=account, **unrecorded), fresh_shell=fresh_shell
        )
        printed = events.Printed.fields(done.stdout, done.stderr)
        outcome = events.ShellOutcome(
            done.exit_code, timed_out=done.timed_out, skipped=done.skipped, **printed
        )
        step.finish(outcome, done.state)


async def _sleep(step: Step[events.SleepIntent]) -> None:
    """A sleep that was cut short lasts only until the time at which it would have ended."""
    await asyncio.sleep(min(step.commit.time - time.time(), 0) + step.intent.seconds)
    step.finish(events.SleepOutcome())


async def _read(step: Step[events.ReadIntent]) -> None:
    branch = step.branch
    async with branch.files:
        graph = branch.store.graph
        entry = graph.layout.file(graph.trees, branch.head.root, step.intent.path)
        step.finish(events.ReadOutcome(entry.ref.hex(), entry.size))


async def _write(step: Step[events.WriteIntent]) -> None:
    async with step.branch.files:
        step.finish(events.WriteOutcome(), await _store(step.branch, step.intent.path, step.intent.data))


async def _edit(step: Step[events.EditIntent]) -> None:
    branch, intent = step.branch, step.intent
    async with branch.files:
        done = textfiles.edit(
            intent.path, branch.head.read(intent.path), intent.old, intent.new, intent.every
        )
        step.finish(
            events.EditOutcome(done.line, done.replaced), await _store(branch, intent.path, done.data)
        )


async def _store(branch: LiveBranch, path: str, data: bytes) -> State:
    """Write as a command would, with its permissions, and so that running processes see the change."""
    graph = branch.store.graph
    layout = graph.layout.of(graph.trees, branch.head.root)
    target, entry = layout.resolve(graph.trees, branch.head.root, path)
    if entry is not None and not entry.is_file:
        raise ShepherdError(f"Cannot write {path}: it is not a regular file.", hint="Remove it first.")
    layout.check_recorded(graph.trees, branch.head.root, target)
    part, *names = layout.locate(target) or [PROJECT]
    if part == PROJECT:  # The project may be a subfolder, and the file lie beside it.
        names = os.fsencode(os.path.relpath(target, layout.project)).split(b"/")
    directory, file = (
        f'"{_PLACES[part]}"/{shlex.quote(os.fsdecode(b"/".join(each)))}' for each in (names[:-1], names)
    )
    command = f"{{ [ -d {directory} ] || command -p mkdir -p {directory}; }} && command -p cat > {file}"
    done = await branch.execute(Job(command, None, stdin=data), fresh_shell=ShellState())
    if done.exit_code:
        reason = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        raise ShepherdError(
            f"Cannot write {path}: {reason}.", hint="Check the path, its permissions and the disk."
        )
    return done.state


_ACTS: dict[type, Any] = {
    events.ShellIntent: _shell,
    events.SleepIntent: _sleep,
    events.ReadIntent: _read,
    events.WriteIntent: _write,
    events.EditIntent: _edit,
}
