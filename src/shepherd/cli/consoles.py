"""Joining this program's input and output to those of a command in the sandbox."""

from __future__ import annotations

import asyncio
import codecs
import os
import signal
import stat
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shepherd.presentation.text import safe

_RESET_MODES = "\x1b[?1047l\x1b[?1000;1002;1003;1004;1006;2004l\x1b[<u\x1b[>4m\x1b[?25h\x1b[m"
"""Turns off the alternate screen, mouse and focus reports, bracketed paste and special keys, and shows the cursor."""


class Output:
    """Passes a command's output on as it comes: exactly into a pipe, and as text to a terminal."""

    size: tuple[int, int] | None = None

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("backslashreplace") for stream in (1, 2) if os.isatty(stream)}

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        """The command gets no input."""

    def show(self, stream: int, data: bytes) -> None:
        if decoder := self._decoders.get(stream):
            data = "\r".join(map(safe, decoder.decode(data).split("\r"))).encode()
        file = (sys.stdout if stream == 1 else sys.stderr).buffer
        try:
            file.write(data)
            file.flush()
        except BrokenPipeError:  # The reader has seen enough, but the step is still recorded.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def has_piped_input() -> bool:
    """Whether standard input is a pipe or a file, as opposed to a terminal or /dev/null."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(0).st_mode)


def pass_input(type_in: Callable[[bytes], None]) -> None:
    """Hand over standard input as it comes, and then its end as no bytes."""
    loop = asyncio.get_running_loop()

    def read() -> bool:
        try:
            data = os.read(0, 1 << 16)
        except BlockingIOError:
            return True
        except OSError:  # It is closed, or its terminal has hung up.
            data = b""
        if not data:
            loop.remove_reader(0)
        type_in(data)
        return bool(data)

    def read_file() -> None:
        if read():
            loop.call_soon(read_file)

    try:
        loop.add_reader(0, read)
    except OSError:  # A file cannot be polled, since it is always ready.
        read_file()


class Terminal:
    """Joins the user's terminal to the one in the sandbox."""

    def __init__(self) -> None:
        self.size: tuple[int, int] | None = self._measure()
        self.has_drawn = False

    def _measure(self) -> tuple[int, int]:
        size = os.get_terminal_size(0)
        return size.columns or 80, size.lines or 24

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        tty.setraw(0, termios.TCSADRAIN)
        pass_input(type_in)
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, lambda: resize(*self._measure()))
        resize(*self._measure())

    def show(self, stream: int, data: bytes) -> None:
        self.has_drawn = True
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Afterwards the terminal is as it was, even if the command was stopped before it could tidy up."""
        settings = termios.tcgetattr(0)
        try:
            yield
        except BaseException:
            if self.has_drawn and os.isatty(1):
                print(_RESET_MODES, end="\r\n", flush=True)
            raise
        finally:
            loop = asyncio.get_running_loop()
            loop.remove_reader(0)
            loop.remove_signal_handler(signal.SIGWINCH)
            if os.isatty(0):
                termios.tcsetattr(0, termios.TCSADRAIN, settings)
