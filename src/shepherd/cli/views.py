"""How commits, messages and patches look, as text and as JSON."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from shepherd.cli.terminal import is_terminal, paint, say, say_bytes
from shepherd.presentation.overview import went_wrong
from shepherd.presentation.summary import spending, summary
from shepherd.presentation.text import one_line, safe
from shepherd.trace import codec, events
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Message

ID_DIGITS = 10
_PATCH_STYLES = (
    ("diff ", "bold"),
    ("--- ", "bold"),
    ("+++ ", "bold"),
    ("@@", "cyan"),
    ("+", "green"),
    ("-", "red"),
)


def quoted(path: str) -> str:
    return path if path.isprintable() else ascii(path)


def log_line(commit: Commit, lanes: str, names: Sequence[str], width: int) -> str:
    event = commit.event
    place = f"@{commit.index:<3} {event.kind:<13}"
    label = f"({', '.join(names)}) " if names else ""
    usage = spending(commit.usage) if "usage" in commit.info else ""
    spent = f" [{usage}]" if usage else ""
    room = width - len(lanes) - ID_DIGITS - len(place) - len(label) - len(spent) - 3
    text = paint(one_line(summary(event), max(room, 24)), "red" if went_wrong(event) else "")
    start = f"{lanes} {paint(commit.id[:ID_DIGITS], 'yellow')} {paint(place, 'dim')}"
    return f"{start} {paint(label, 'green')}{text}{paint(spent, 'dim')}".rstrip()


def show_message(message: Message) -> None:
    print(paint(f"[{message.role}]", "bold"))
    if message.content:
        say(message.content.rstrip("\n"))
    for call in message.tool_calls:
        print(paint(safe(f"{call.name} {call.arguments}"), "cyan"))
    print()


def show_commit(commit: Commit, intent: events.Event | None) -> None:
    """Print a commit in full. If it is an outcome, `intent` is the request that it answers."""
    print(paint(f"commit {commit.id}", "yellow"))
    facts = {
        "Step": f"{commit.index} ({commit.event.kind})",
        "Parents": " ".join(parent[:ID_DIGITS] for parent in commit.parents),
        "Time": time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(commit.time)),
        "Took": f"{commit.info['seconds']:.3f} s" if "seconds" in commit.info else "",
        "Tokens": spending(commit.usage),
        "Shell in": "" if commit.shell.cwd == "." else commit.shell.cwd,
        "Labels": codec.encode(labels).decode() if (labels := commit.annotations) else "",
    }
    for name, value in facts.items():
        if value:
            say(f"{name + ':':<10}{value}")
    print()
    if intent is not None and not isinstance(intent, events.ModelIntent):
        say(summary(intent))
    match commit.event:
        case (events.ShellOutcome(error=None) | events.WrapOutcome(error=None)) as done:
            for output in filter(None, (done.stdout, done.stderr)):
                say(output.rstrip("\n"))
            say(summary(done.replace(stdout="", stderr="")))
        case events.ModelIntent(messages=messages):
            for message in messages:
                show_message(message)
        case events.ModelOutcome(error=None, message=message):
            show_message(message)
        case events.EditIntent() as edit:
            say(f"In {edit.path}, replace:\n{edit.old}\nwith:\n{edit.new}")
        case event:
            say(summary(event))


def show_patch(patch: str) -> None:
    if not is_terminal():
        say_bytes(os.fsencode(patch))
        return
    for line in safe(patch).split("\n")[:-1]:
        print(paint(line, next((style for start, style in _PATCH_STYLES if line.startswith(start)), "")))
