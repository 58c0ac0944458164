"""exec and shell: the user's own commands, run on a branch and recorded like an agent's."""

from __future__ import annotations

import asyncio
import codecs
import os
import shlex
import signal
import sys
import termios
import tty
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shepherd.cli.sessions import branch_at, command, drop, reopen, session_for
from shepherd.cli.terminal import safe, warn
from shepherd.runtime import effects
from shepherd.runtime.branch import LiveBranch
from shepherd.runtime.run import Run
from shepherd.sandbox.protocol import Console
from shepherd.sandbox.shell import interactive
from shepherd.trace.events import ShellOutcome


class _Output:
    """Passes a command's output on as it comes: exactly into a pipe, and as text to a terminal."""

    size: tuple[int, int] | None = None

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("backslashreplace") for stream in (1, 2) if os.isatty(stream)}

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        """The command gets no input, which a trace could not repeat."""

    def show(self, stream: int, data: bytes) -> None:
        if decoder := self._decoders.get(stream):
            data = "\r".join(map(safe, decoder.decode(data).split("\r"))).encode()
        file = (sys.stdout if stream == 1 else sys.stderr).buffer
        try:
            file.write(data)
            file.flush()
        except BrokenPipeError:  # The reader has seen enough, but the step is still recorded.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


class _Terminal:
    """Joins the user's terminal to the one in the sandbox."""

    def __init__(self) -> None:
        self.size: tuple[int, int] | None = self._measure()

    def _measure(self) -> tuple[int, int]:
        size = os.get_terminal_size(0)
        return size.columns or 80, size.lines or 24

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(0, lambda: type_in(os.read(0, 4096)))
        loop.add_signal_handler(signal.SIGWINCH, lambda: resize(*self._measure()))

    def show(self, stream: int, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    @contextmanager
    def raw(self) -> Iterator[None]:
        settings = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSADRAIN)
        try:
            yield
        finally:
            asyncio.get_running_loop().remove_reader(0)
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


async def _attend(branch: LiveBranch, script: str, timeout: float | None, console: Console) -> ShellOutcome:
    intent = effects.shell_intent(script, timeout)
    step = await Run(branch).drive(lambda lane: effects.perform(lane, intent, console=console))
    outcome: ShellOutcome = step.outcome
    return outcome


def _status(outcome: ShellOutcome) -> int:
    if outcome.timed_out:
        warn("The command ran out of time. Its changes so far are recorded.")
    if outcome.skipped:
        warn(f"Not kept: {', '.join(outcome.skipped)}")
    return outcome.exit_code


@command
async def exec(args: Namespace) -> int:
    script = args.words[0] if len(args.words) == 1 else shlex.join(args.words)
    async with session_for(args) as session:
        return _status(await _attend(reopen(session, args.branch), script, args.timeout, _Output()))


@command
async def shell(args: Namespace) -> int:
    """On a branch that is free, the visit is a step of it. Anywhere else it is a fork, kept if files changed."""
    async with session_for(args) as session:
        row = session.store.refs.get(args.ref)
        in_place = row is not None and not session.store.refs.is_live(row.id)
        branch = reopen(session, args.ref) if in_place else branch_at(session, args.ref)
        before = branch.head
        try:
            if os.isatty(0):
                warn(f"A shell at {args.ref}. What you change is recorded when you exit.")
                with (console := _Terminal()).raw():
                    script = interactive(args.ref, os.environ.get("TERM", "dumb"))
                    return _status(await _attend(branch, script, None, console))
            return _status(await _attend(branch, os.fsdecode(sys.stdin.buffer.read()), None, _Output()))
        finally:
            if branch.head.tree != before.tree:
                warn(f"Your changes are on the branch {branch.name}.")
            elif not in_place:
                await drop(branch)
