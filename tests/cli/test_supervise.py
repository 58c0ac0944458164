"""`shepherd supervise`, with scripted workers behind a real model server."""

import json
import os
import pty
import re
import signal
import subprocess
import threading

import pytest
from helpers import SHEPHERD, cli, json_value, wait_until
from model_server import ModelServer, turn

WORDS = ["supervise", "red", "blue", "--name", "both", "--model", "openai:m", "--check", "grep -q red README"]


class Painters:
    """Each appends its word to the same line. With `hold` clear, blue waits before it ends its second attempt."""

    def __init__(self):
        self.hold, self.holding, self.red_done = (threading.Event() for _ in range(3))
        self.hold.set()

    def __call__(self, body):
        word = body["messages"][1]["content"]
        if turn(body) == 0:
            assert word == "red" or self.red_done.wait(60)
            command = f"sed -i '1s/$/ {word}/' README # \x1b[2J"
            return [("bash", {"command": command})]
        if "other agents" in json.dumps(body["messages"]):
            self.holding.set()
            self.hold.wait(60)
        self.red_done.set()
        return "Done."


@pytest.fixture
def server():
    with ModelServer(Painters()) as server:
        yield server


def test_it_shows_the_conflict_and_the_handoff_and_leaves_the_directory_alone(project, server):
    shown = cli(project, *WORDS, env=server.env).stdout
    for part in (
        "! conflict of b and a",
        "hello blue",
        "> handoff b from a",
        "The check passes",
        "apply both",
    ):
        assert part in shown
    assert "\x1b" not in shown and (project / "README").read_text() == "hello\n"
    assert cli(project, "show", "both:README").stdout == "hello red blue\n"
    report = json_value(project, *WORDS, "--name", "alone", "--policy", "none", env=server.env, status=1)
    assert (report["merged"], report["actions"], report["findings"][0]["paths"]) == (False, [], ["README"])
    assert "two or more" in cli(project, "supervise", "red", status=1).stderr


def test_on_a_terminal_each_worker_has_a_line_that_is_redrawn(project, server):
    ours, theirs = pty.openpty()
    env, shown = {**os.environ, **server.env, "TERM": "xterm"}, b""
    with subprocess.Popen([*SHEPHERD, *WORDS], cwd=project, env=env, stdout=theirs) as running:
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):  # That is how a terminal ends.
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert running.returncode == 0 and b"\x1b[1A\x1b[2K" in shown and b"\x1b[2J" not in shown
    text = re.sub(rb"\x1b\[\d+m", b"", shown)
    assert b"tokens  thinking" in text and b"tokens  done" in text


@pytest.mark.parametrize("again", [["resume", "both", "-q"], [*WORDS, "--json"]])
def test_a_killed_supervisor_is_resumed_and_asks_for_nothing_twice(project, server, again):
    server.script.hold.clear()
    env = {**os.environ, **server.env}
    with subprocess.Popen([*SHEPHERD, *WORDS], cwd=project, env=env, stdout=subprocess.DEVNULL) as running:
        wait_until(server.script.holding.is_set)
        running.send_signal(signal.SIGKILL)
    server.script.hold.set()
    asked = len(server.requests)
    report = json.loads(cli(project, *again, env=server.env).stdout)
    assert report["merged"] and [action["kind"] for action in report["actions"]] == ["handoff"]
    assert len(server.requests) == asked + 1  # The one that was under way.
    assert cli(project, "show", "both:README").stdout == "hello red blue\n"
