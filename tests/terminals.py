"""A real terminal, in tmux, with a shell that a test types into."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager

from helpers import SHEPHERD


class Terminal:
    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *words):
        command = ["tmux", "-f", os.devnull, "-S", self._socket, *map(str, words)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def wait_for(self, text, seconds=40):
        deadline = time.monotonic() + seconds
        while text not in (screen := self.screen()):
            is_hopeless = time.monotonic() > deadline or re.search(r"status=[1-9]", screen)
            assert not is_hopeless, f"{text!r} is not on the screen:\n{screen}"
            time.sleep(0.05)
        return screen

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, line):
        self.press("-l", line)
        self.wait_for(line)
        time.sleep(0.2)  # An agent takes an Enter that comes at once for part of a paste.
        self.press("Enter")

    def paste(self, text):
        self.tmux("set-buffer", text)
        self.tmux("paste-buffer", "-p")

    def shepherd(self, *words):
        """Runs the command on a cleared screen, which shows `status=N` once it has ended."""
        self.press("-l", f'clear; {shlex.join([*SHEPHERD, *words])}; echo "status=$?"\n')


@contextmanager
def terminal(directory):
    with tempfile.TemporaryDirectory() as place:  # A socket's path has to be short.
        opened = Terminal(f"{place}/tmux")
        opened.tmux("new-session", "-d", "-x", 120, "-y", 50, "-c", directory, "bash", "--norc")
        try:
            yield opened
        finally:
            opened.tmux("kill-server")
