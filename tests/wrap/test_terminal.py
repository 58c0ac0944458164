"""A wrapped agent's terminal and piped input."""

import sys

import pytest
from helpers import cli, json_lines

CHAT = (sys.executable, "-S", "programs/chat.py")


@pytest.fixture(autouse=True)
def echo(server):
    server.script = lambda body: f"You said {body['messages'][-1]['content']!r}."


def steps(project, branch, kind):
    return [each for each in json_lines(project, "log", branch) if each["event"]["kind"] == kind]


def said(body):
    return [each["content"] for each in body["messages"] if each["role"] == "user"]


def test_resizing_ctrl_c_pasting_and_a_password(project, server, window):
    window.shepherd("wrap", "--name", "b", "--", *CHAT)
    window.wait_for("1>")
    window.tmux("resize-window", "-x", 90, "-y", 40)
    window.type("size")
    window.wait_for(f"90 by 40 in {window.tmux('show', '-gv', 'default-terminal').strip()}")
    window.press("C-c")
    window.wait_for("Interrupted.")
    window.press("C-z")
    window.type("login")
    window.wait_for("Password:")
    window.press("hunter2", "Enter")
    window.wait_for("7 letters")
    window.paste("ünï")
    window.press("Enter")
    window.wait_for("2>")
    window.press("C-d")
    window.wait_for("status=0")
    assert said(server.requests[0]) == ["\x1b[200~ünï\x1b[201~"]
    typed = steps(project, "b", "wrap.input")[0]["event"]["text"]
    assert typed.endswith("login\nünï\n") and "hunter2" not in cli(project, "log", "b", "--json").stdout
    window.press("-l", "echo $((6 * 7))\n")
    window.wait_for("42")


@pytest.mark.parametrize("processes", ["keep", "restart"])
def test_a_fork_has_the_screen_and_takes_typing(project, server, window, processes):
    window.shepherd("wrap", "--name", "b", "--", *CHAT)
    for number, line in enumerate(("one", "two", "three"), 1):
        window.wait_for(f"{number}>")
        window.type(line)
    window.wait_for("4>")
    window.press("C-d")
    window.wait_for("status=0")
    assert [each["event"]["text"] for each in steps(project, "b", "wrap.input")[:3]] == [
        "one\n",
        "two\n",
        "three\n",
    ]
    cli(project, "fork", f"b@{steps(project, 'b', 'model.intent')[1]['step']}", "c")
    window.press("clear", "Enter")
    window.shepherd("resume", "c", "--processes", processes)
    window.wait_for("You said 'two'")
    window.type("other")
    screen = window.wait_for("You said 'other'")
    assert "Welcome." in screen and "You said 'one'" in screen and "three" not in screen
    assert said(server.requests[-1]) == ["one", "two", "other"] and len(server.requests) == 5
    window.press("C-d")
    window.wait_for("status=0")

    cli(project, "fork", f"b@{steps(project, 'b', 'model.intent')[2]['step']}", "d")
    assert "You said 'three'" in cli(project, "resume", "d", "--processes", processes).stdout


@pytest.mark.parametrize("processes", ["keep", "restart"])
def test_piped_input_reaches_the_agent_and_its_forks(project, server, processes):
    assert "You said 'two'" in cli(project, "wrap", "--name", "b", "--", *CHAT, input="one\ntwo\n").stdout
    assert steps(project, "b", "wrap.input")[0]["event"]["text"] == "one\ntwo\n"
    cli(project, "fork", f"b@{steps(project, 'b', 'model.intent')[0]['step']}", "c")
    assert "You said 'two'" in cli(project, "resume", "c", "--processes", processes).stdout
    assert server.requests[2:] == server.requests[:2]
