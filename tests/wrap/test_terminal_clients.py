"""Interactive sessions of the real Claude Code and Codex, in tmux."""

import json
import re

import pytest
from agent_sessions import AGENTS, NO_TELEMETRY
from helpers import cli, json_lines, make_repository, write


@pytest.fixture
def home(home, project):
    """That of a user who has been through each agent's first questions."""
    make_repository(project)
    state = {"hasCompletedOnboarding": True, "projects": {str(project): {"hasTrustDialogAccepted": True}}}
    write(home / ".claude.json", json.dumps(state))
    permissions = {"allow": ["Bash"], "defaultMode": "acceptEdits", "disableAutoMode": "disable"}
    settings = {"env": dict([NO_TELEMETRY.split("=")]), "permissions": permissions}
    write(home / ".claude/settings.json", json.dumps(settings))
    config = f"""
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false
        projects."{project}".trust_level = "trusted"
    """
    write(home / ".codex/config.toml", config)
    return home


def prompts(body, agent):
    return list(dict.fromkeys(re.findall(r"Make (\w+)\.", json.dumps(body[agent.conversation]))))


@pytest.mark.parametrize("name", AGENTS)
def test_three_prompts_are_forked_at_the_second(project, home, server, window, name):
    agent, ready = AGENTS[name], {"claude": "accept edits on", "codex": "Ask Codex"}[name]

    def script(body):
        if (
            not agent.has_tools(body)
            or "task title" in json.dumps(body)
            or not (asked := prompts(body, agent))
        ):
            return "A title"
        command = f"echo {asked[-1]} >> made"
        return f"Have made {asked[-1]}." if command in json.dumps(body) else agent.shell(command)

    def ask(thing):
        window.type(f"Make {thing}.")
        return window.wait_for(f"Have made {thing}.")

    def leave():
        window.type("/exit")
        window.wait_for("status=0")
        window.press("clear", "Enter")

    server.script = script
    window.shepherd("wrap", "--name", "b", "--", name)
    window.wait_for(ready)
    for thing in ("one", "two", "three"):
        ask(thing)
    leave()
    assert cli(project, "show", "b:made").stdout.split() == ["one", "two", "three"]
    rows = cli(project, "log", "b").stdout
    assert re.findall(r" user +(.*)", rows) == ["Make one.", "Make two.", "Make three."]
    assert re.findall(r" (t\d|sub) ", rows) == [f"t{number}" for number in range(1, 7)] and "x1b" not in rows
    log = json_lines(project, "log", "b")
    typed = next(each for each in log if "Make two." in each["event"].get("text", ""))

    for fork, way in (("live", "restored"), ("cold", "notes")):
        cli(project, "fork", f"b@{typed['step']}", fork)
        window.shepherd("resume", fork)
        window.wait_for("Have made two.")
        screen = ask(fork)
        assert "Have made one." in screen and "Make three." not in screen
        leave()
        assert cli(project, "show", f"{fork}:made").stdout.split() == ["one", "two", fork]
        last = [body for body in server.requests if agent.has_tools(body)][-1]
        assert prompts(last, agent) == ["one", "two", fork] and "restored from its file" not in json.dumps(
            last
        )
        events = (each["event"] for each in json_lines(project, "log", fork))
        (restart,) = (each for each in events if each["kind"] == "process.restart")
        assert restart[way] and (fork == "live" or "its own session file" in restart["notes"][0])
        cli(project, "gc", "--cache")
