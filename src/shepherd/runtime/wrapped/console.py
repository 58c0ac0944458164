"""A wrapped agent's input and output: passing them on, and keeping what the user types for the trace."""

from __future__ import annotations

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Iterable

from shepherd.errors import LimitExceeded
from shepherd.trace.commits import Commit
from shepherd.trace.events import Typed
from shepherd.trace.info import Info
from shepherd.workspace.branch import LiveBranch

_MOST_INPUT = 32 << 20
"""Between two model calls."""
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_].*?(?:\x07|\x1b\\)|O.)", re.DOTALL)
"""Special keys, the marks around a paste, and the terminal's answers to questions."""
_USUAL_SIZE = (80, 24)
_ABOUT_TERMINAL = ("TERM", "COLORTERM", "COLORFGBG", "NO_COLOR", "TERM_PROGRAM", "TERM_PROGRAM_VERSION")
_CTRL_D, _CTRL_D_SECONDS = b"\x04", (2.0, 2.3)
"""When to press it for a user who is not there. Some agents ask for it twice."""


def recorded_input(commit: Commit) -> bytes:
    """What the agent had been given since the call before the one that arrived at this commit."""
    if "input" in commit.info:
        return commit.info["input"].encode("latin-1")
    return commit.event.text.encode() if isinstance(commit.event, Typed) else b""


class AgentConsole:
    """The `Console` of one run of the agent. `earlier` is the commit of its latest call, if it has made any."""

    def __init__(self, branch: LiveBranch, earlier: Commit | None) -> None:
        self._branch, self._observer = branch, branch.session.observer
        self.size = self._observer.terminal_size()
        self.has_input = self._observer.has_input()
        if earlier is not None:
            self.size = (self.size or _USUAL_SIZE) if earlier.info.get("terminal") else None
        self._has_ended = earlier is not None and not earlier.info.get("input_open")
        self.on_error: Callable[[Exception], None] = lambda error: None
        self.is_hidden: Callable[[], bool] = lambda: False
        self._type_in: Callable[[bytes], None] = lambda data: None
        self._unrecorded = bytearray()
        self._to_repeat: deque[tuple[int, bytes]] = deque()
        self._held: list[bytes] = []
        self._timers: list[asyncio.TimerHandle] = []

    @property
    def variables(self) -> dict[str, str]:
        """Those that tell the agent what its terminal can do."""
        given = {name: os.environ[name] for name in _ABOUT_TERMINAL if name in os.environ}
        return {"TERM": "xterm-256color", **given} if self.size else {}

    @property
    def needs_pipe(self) -> bool:
        return self.has_input or bool(self._to_repeat)

    def repeat(self, inputs: Iterable[tuple[int, bytes]]) -> None:
        """Have the agent get recorded input first. Each comes with the number of the exchange that it led to."""
        self._to_repeat += ((number, data) for number, data in inputs if data)

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        self._type_in = type_in
        if self._has_ended and self.size is None:
            self._held.append(b"")
        else:
            self._has_ended = False
            self._observer.attach(self._take, resize, terminal=self.size is not None)
        self.answered(-1)

    def show(self, stream: int, data: bytes) -> None:
        self._observer.output(self._branch.name, stream, data)

    def _take(self, data: bytes) -> None:
        self._has_ended = not data
        if len(self._unrecorded) + len(data) > _MOST_INPUT:
            cause = f"The agent was given more than {_MOST_INPUT >> 20} MB of input between two model calls."
            self.on_error(LimitExceeded(cause, hint="Put it in a file in the project, and name that."))
            return
        if not self.is_hidden():
            self._unrecorded += data
        if self._to_repeat and self.size is None:
            self._held.append(data)
        else:
            self._type_in(data)

    def answered(self, number: int) -> None:
        """The agent has its answer in this exchange, and so gets what it was then given."""
        while self._to_repeat and self._to_repeat[0][0] <= number + 1:
            self._type_in(self._to_repeat.popleft()[1])
        while self._held and not self._to_repeat:
            self._type_in(self._held.pop(0))

    def at_rest(self) -> None:
        """The agent has had its last word. With a terminal that nobody types into, it would now wait for ever."""
        if self.size is not None and self._has_ended and not self._to_repeat:
            self.stirred()
            later = asyncio.get_running_loop().call_later
            self._timers = [later(seconds, self._type_in, _CTRL_D) for seconds in _CTRL_D_SECONDS]

    def stirred(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def to_record(self) -> tuple[Typed | None, Info]:
        """The input since this was last asked: an event if there are words in it, and what else a commit needs."""
        data, self._unrecorded = bytes(self._unrecorded), bytearray()
        text = data.decode(errors="replace")
        if self.size is not None:
            text = _ESCAPES.sub("", text).replace("\r", "\n")
        event, info = Typed(text) if text.strip() else None, Info()
        if data != (event.text.encode() if event else b""):
            info["input"] = data.decode("latin-1")
        if self.size is not None:
            info["terminal"] = True
        elif not self._has_ended:
            info["input_open"] = True
        return event, info
