"""Telling the user what a session is doing, as it happens."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shepherd.cli import terminal
from shepherd.cli.consoles import Output, Terminal, has_piped_input, pass_input
from shepherd.cli.terminal import Part, say
from shepherd.presentation import overview
from shepherd.presentation.summary import spending, summary
from shepherd.presentation.text import excerpt, one_line, safe
from shepherd.trace import events
from shepherd.trace.commits import Commit
from shepherd.workspace.observer import Observer

if TYPE_CHECKING:
    from rich.progress import Progress

_PROGRESS_DELAY_SECONDS = 0.5
_OUTPUT_LINES = 10


class Reporter(Observer):
    """Shows the progress of long file work, and what an import left out, on standard error."""

    def __init__(self) -> None:
        self._stage = ""
        self._due = self._quiet_until = 0.0
        self._started = time.monotonic()
        self._bar: Progress | None = None

    def progress(self, stage: str, files: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._due = stage, now + _PROGRESS_DELAY_SECONDS
        elif now >= self._due:
            line = f"{stage[0].upper()}{stage[1:]}: {files:,}"
            self._due = now + 0.1
            if sys.stderr.isatty():
                self._draw_bar(line)
            elif now >= self._quiet_until:  # A log gets a line at ever longer intervals.
                self._quiet_until = now + min(max((now - self._started) / 4, 2), 60)
                terminal.warn(line)

    def _draw_bar(self, line: str) -> None:
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        if (bar := self._bar) is None:
            self._bar = bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(20),
                TimeElapsedColumn(),
                console=terminal.console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            bar.add_task("", total=None)
            bar.start()
        bar.update(bar.task_ids[0], description=safe(line), refresh=True)

    def clear(self) -> None:
        bar, self._bar, self._stage = self._bar, None, ""
        if bar is not None:
            bar.stop()

    def close(self) -> None:
        self.clear()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Within the block, a wrapped agent may have the user's input and terminal."""
        yield

    def warn(self, message: str) -> None:
        self.clear()
        terminal.warn(f"warning: {message}")

    def notice(self, message: str) -> None:
        self.warn(message)

    def commit(self, branch: str, commit: Commit) -> None:
        self.clear()
        super().commit(branch, commit)


class PassthroughPrinter(Reporter):
    """Passes a wrapped agent's own input and output through, and prints none of its steps."""

    lends_terminal = True

    def __init__(self) -> None:
        super().__init__()
        self._output = Output()
        self._terminal: Terminal | None = None
        self._screen: Output | Terminal = self._output
        self._has_input = False
        self._held_warnings: list[str] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._has_input = has_piped_input()
        if not (self.lends_terminal and os.isatty(0) and os.isatty(1)):
            yield
            return
        self._terminal = Terminal()
        try:
            with self._terminal.lent():
                yield
        finally:
            self._terminal, self._screen = None, self._output
            for message in self._held_warnings:
                self.warn(message)

    def terminal_size(self) -> tuple[int, int] | None:
        return self._terminal.size if self._terminal else None

    def has_input(self) -> bool:
        return self._has_input

    def attach(
        self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None], *, terminal: bool
    ) -> None:
        self.clear()
        if terminal and self._terminal is not None:
            self._screen = self._terminal
            self._terminal.attach(type_in, resize)
        elif self._has_input:
            pass_input(type_in)
        else:
            super().attach(type_in, resize, terminal=terminal)

    def output(self, branch: str, stream: int, data: bytes) -> None:
        self.clear()
        self._screen.show(stream, data)

    def progress(self, stage: str, files: int) -> None:
        if self._screen is self._output:
            super().progress(stage, files)

    def warn(self, message: str) -> None:
        """A warning waits while the agent has the screen."""
        if self._screen is self._output:
            super().warn(message)
        else:
            self._held_warnings.append(message)

    def commit(self, branch: str, commit: Commit) -> None:
        super().commit(branch, commit)
        if (
            isinstance(commit.event, events.Restarted)
            and commit.event.restored
            and self._screen is self._output
        ):
            terminal.warn(one_line(f"Restored from memory: {'; '.join(commit.event.restored)}", 400))


class JsonLines(PassthroughPrinter):
    """Prints each commit as a line of JSON. A wrapped agent's output goes to standard error instead."""

    lends_terminal = False

    def output(self, branch: str, stream: int, data: bytes) -> None:
        super().output(branch, 2, data)

    def commit(self, branch: str, commit: Commit) -> None:
        super().commit(branch, commit)
        terminal.say_json({**overview.commit_data(commit), "branch": branch})
        sys.stdout.flush()


class StepPrinter(Reporter):
    """Prints each step beside its ref, BRANCH@N. One reply at a time is shown as it is written."""

    def __init__(self) -> None:
        super().__init__()
        self.last_reply = ""
        self._open_calls: dict[str, set[str]] = {}
        """By branch, the positions of the model calls that await a reply."""
        self._streaming: str | None = None
        """The branch whose reply is being written on the current line."""
        self._streamed: dict[str, str] = {}
        """By branch, the part of the current reply that has been printed."""

    def text(self, branch: str, piece: str) -> None:
        if len(self._open_calls.get(branch, ())) != 1 or self._streaming not in (None, branch):
            return
        if self._streaming is None:
            if branch in self._streamed:
                return
            self._streaming = branch
            say((f"{branch:<14} ", "dim"), end="")
        self._streamed[branch] = self._streamed.get(branch, "") + piece
        print(safe(piece).replace("\n", "\n" + " " * 15), end="", flush=True)

    def clear(self) -> None:
        super().clear()
        if self._streaming is not None:
            self._streaming = None
            print()

    def commit(self, branch: str, commit: Commit) -> None:
        super().commit(branch, commit)
        event, open_calls = commit.event, self._open_calls.setdefault(branch, set())
        if isinstance(event, events.ModelIntent):
            open_calls.add(event.at)
        elif isinstance(event, events.Outcome):
            open_calls.discard(event.at)
        label = f"{branch}@{commit.index}"
        for line in self._lines(branch, commit):
            say((f"{label:<14} ", "dim"), line)
            label = ""
        sys.stdout.flush()

    def _lines(self, branch: str, commit: Commit) -> Sequence[Part]:
        event, width = commit.event, max(40, terminal.columns() - 15)
        if isinstance(event, events.Outcome) and event.error:
            if isinstance(event, events.Aborted) and event.error.types[0].endswith(":ContextFull"):
                return [("The model's context is full.", "blue")]
            return [(one_line(str(event.error), width), "red")]
        match event:
            case events.ModelOutcome(message=message):
                self.last_reply = message.content
                was_streamed = self._streamed.pop(branch, "") == message.content
                lines: list[Part] = [] if was_streamed else [*excerpt(message.content, 200)]
                if spent := spending(commit.usage):
                    lines.append((f"[{spent}]", "dim"))
                return lines
            case events.ShellIntent() | events.WrapIntent():
                return [(line, "cyan") for line in excerpt(f"$ {event.command}", _OUTPUT_LINES)]
            case events.ShellOutcome():
                lines = [(line, "dim") for line in excerpt(event.stdout + event.stderr, _OUTPUT_LINES)]
                if event.exit_code or event.skipped:
                    status = one_line(summary(event.replace(stdout="", stderr="")), width)
                    lines.append((status, "red"))
                return lines
            case (
                events.ModelIntent(compaction=None)
                | events.Observed()
                | events.Imported()
                | events.Detached()
            ):
                return []
            case events.ScopeIntent(op="watch") | events.ToolOutcome(result=None):
                return []
            case events.ReadOutcome() | events.WriteOutcome() | events.EditOutcome() | events.ScopeOutcome():
                return []
            case events.TaskEnd() if "." not in event.at:
                return [("done", "green")]
        return [(one_line(f"{event.kind.partition('.')[0]} {summary(event)}", width), "blue")]
