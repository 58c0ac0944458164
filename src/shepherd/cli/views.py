"""How commits, messages and patches look, as text."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from shepherd.cli.terminal import ID_DIGITS, Part, columns, is_terminal, say, say_bytes
from shepherd.presentation.overview import went_wrong
from shepherd.presentation.row_summary import summarise
from shepherd.presentation.rows import Row
from shepherd.presentation.summary import spending, summary
from shepherd.presentation.text import one_line, safe
from shepherd.trace import codec, events
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Message, Usage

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


def _heads(names: Sequence[str]) -> Part:
    return (f"({', '.join(names)}) " if names else "", "green")


def _spent(usage: Usage) -> str:
    return f" [{text}]" if (text := spending(usage)) else ""


def show_log_line(commit: Commit, lanes: str, names: Sequence[str]) -> None:
    event, heads = commit.event, _heads(names)
    place, spent = f" @{commit.index:<3} {event.kind:<13} ", _spent(commit.usage)
    room = columns() - len(lanes) - ID_DIGITS - len(place) - len(heads[0]) - len(spent) - 1
    text = (one_line(summary(event), max(room, 24)), "red" if went_wrong(event) else "")
    say(f"{lanes} ", (commit.id[:ID_DIGITS], "yellow"), (place, "dim"), heads, text, (spent, "dim"), fit=True)


def show_row(row: Row, lanes: str, names: Sequence[str]) -> None:
    """One line. What was said, done and changed share its width, and the shorter ones leave room to the rest."""
    story, heads = summarise(row), _heads(names)
    first, last = row.commits[0].index, row.commits[-1].index
    steps = f"@{first}" if first == last else f"@{first}-{last}"
    start = f"{lanes} {steps:<9}{'  ' * row.depth}"
    spent = _spent(story.usage) if columns() >= 160 else ""
    pieces = [
        (story.said, "red" if story.went_wrong and not story.effects else ""),
        ("; ".join(map(str, story.effects)), "red" if story.went_wrong else "cyan"),
        ("changed " + ", ".join(story.changed) if story.changed else "", "green"),
    ]
    pieces = [(one_line(text, columns()), style) for text, style in pieces if text.strip()]
    room = max(columns() - len(start) - 7 - len(heads[0]) - len(spent) - 3 * (len(pieces) - 1), 36)
    for place, (text, style) in enumerate(by_length := sorted(pieces, key=lambda piece: len(piece[0]))):
        cut = one_line(text, room // (len(by_length) - place))
        pieces[pieces.index((text, style))] = (cut, style)
        room -= len(cut)
    joined = [part for piece in pieces for part in ((" · ", "dim"), piece)][1:]
    say(start, (f"{story.label:<6} ", "yellow"), heads, *joined, (spent, "dim"), fit=True)


def show_message(message: Message) -> None:
    say((f"[{message.role}]", "bold"))
    if message.content:
        say(message.content.rstrip("\n"))
    for call in message.tool_calls:
        say((f"{call.name} {call.arguments}", "cyan"))
    print()


def show_commit(commit: Commit, intent: events.Event | None) -> None:
    """Print a commit in full. If it is an outcome, `intent` is the request that it answers."""
    say((f"commit {commit.id}", "yellow"))
    facts = {
        "Step": f"{commit.index} ({commit.event.kind})",
        "Parents": " ".join(parent[:ID_DIGITS] for parent in commit.parents),
        "Time": time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(commit.time)),
        "Took": f"{commit.info['seconds']:.3f} s" if "seconds" in commit.info else "",
        "Model": commit.info.get("model", ""),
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
        say((line, next((style for start, style in _PATCH_STYLES if line.startswith(start)), "")))
