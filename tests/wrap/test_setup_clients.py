"""The real Claude Code, Codex and Gemini CLI with a user's own set-up. They are in the directory $AGENT_BIN."""

import json
import shutil

import pytest
from agent_homes import PLANTED, chatgpt_login, claude_home, codex_home, everything_kept
from helpers import cli, json_value, make_repository, on_disk, write
from model_server import KEY, codex_shell, turn
from roots import add_libraries, make_root, make_task


def assert_nothing_is_kept(project, server, marker):
    """`marker` is in the agent's memory and in its calls, and so shows that the search reads each place."""
    places = everything_kept(project, "b")
    places["the requests"] = b"".join(server.sent)
    for place in ("the store", "the images", "bundle", "jsonl", "the requests"):
        assert marker.encode() in places[place], place
    for place, data in places.items():
        assert PLANTED.encode() not in data and KEY.encode() not in data, place


def test_claude_code_has_the_users_set_up_and_login(project, home, server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    claude_home(home, project)
    before = on_disk(home)
    look = (
        "Bash",
        {"command": "echo $FAVOURITE; env; cat ~/.claude.json ~/.claude/*.json ~/.claude/.c*.json"},
    )
    server.script = [("mcp__greeter__greet", {}), look, "Done."]
    done = cli(project, "wrap", "--name", "b", "--", "claude", "-p", "Do it.")
    assert done.stdout == "Done.\n"
    first, last = json.dumps(server.requests[0]), json.dumps(server.requests[-1]["messages"])
    for text in ("Answer in haiku.", "Prefer tabs.", "Bakes bread.", "The hook ran."):
        assert text in first
    assert server.requests[0]["model"] == "claude-opus-4-5"
    assert "Greetings from the server." in last and "teal" in last
    assert {each["authorization"] for each in server.headers} == {f"Bearer {PLANTED}-claude"}
    assert "oauth" in server.headers[0]["anthropic-beta"] and "x-api-key" not in server.headers[0]
    assert "The MCP server tracker of ~/.claude.json is left out" in done.stderr
    assert on_disk(home) == before
    assert_nothing_is_kept(project, server, "Answer in haiku.")


def test_codex_has_the_users_set_up_and_login(project, home, server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    make_repository(project)
    codex_home(home, project)
    before = on_disk(home)
    greet = ("exec", {"input": "text(await tools.mcp__greeter__greet({}))"})
    server.script = [greet, codex_shell("echo 1 > a; env; cat ~/.codex/{auth.json,config.toml}"), "Done."]
    done = cli(
        project,
        "wrap",
        "--name",
        "b",
        "--",
        "codex",
        "exec",
        "-c",
        'sandbox_mode="workspace-write"',
        "Do it.",
    )
    assert done.stdout == "Done.\n"
    first, last = json.dumps(server.requests[0]), json.dumps(server.requests[-1]["input"])
    assert "Answer in haiku." in first and "baking/SKILL.md" in first
    assert server.requests[0]["reasoning"]["effort"] == "high"
    assert "Greetings from the server." in last and cli(project, "show", "b:a").stdout == "1\n"
    tokens = chatgpt_login()["tokens"]
    assert {each["authorization"] for each in server.headers} == {f"Bearer {tokens['access_token']}"}
    assert server.headers[0]["chatgpt-account-id"] == tokens["account_id"]
    assert "The MCP server tracker of ~/.codex/config.toml is left out" in done.stderr
    assert on_disk(home) == before
    assert_nothing_is_kept(project, server, "Answer in haiku.")


@pytest.fixture
def logged_in(project, home, server, monkeypatch):
    """A user with both subscriptions and no key, in a trusted project that asks for Codex's own sandbox."""
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("OPENAI_API_KEY")
    write(project / ".codex/config.toml", 'sandbox_mode = "workspace-write"')
    make_repository(project)
    claude_home(home, project)
    codex_home(home, project)


@pytest.mark.parametrize(("agent", "ready"), [("claude", "for shortcuts"), ("codex", "Ask Codex")])
def test_a_terminal_opens_at_the_prompt_with_no_question_asked_again(
    project, logged_in, window, server, agent, ready
):
    server.script = [shell(agent, "echo 1 > a"), "All done."]
    window.shepherd("wrap", "--name", "b", "--", agent)
    window.wait_for(ready)
    window.type("Do it.")
    window.wait_for("All done.")
    assert all(PLANTED in each["authorization"] for each in server.headers)
    window.type("/exit")
    window.wait_for("status=0")
    assert cli(project, "show", "b:a").stdout == "1\n"


def test_gemini_cli_has_the_users_settings_and_memory(project, home, server):
    settings = {
        "model": {"name": "gemini-2.5-flash"},
        "security": {"auth": {"selectedType": "oauth-personal"}},
    }
    write(home / ".gemini/settings.json", f"// Mine.\n{json.dumps(settings)}")
    write(home / ".gemini/GEMINI.md", "Answer in haiku.")
    write(home / ".gemini/trustedFolders.json", json.dumps({str(project): "TRUST_FOLDER"}))
    server.script = ["Done."]
    assert cli(project, "wrap", "--", "gemini", "-p", "Do it.").stdout == "Done.\n"
    assert "flash" in server.paths[-1] and b"Answer in haiku." in server.sent[-1]
    assert server.headers[-1]["x-goog-api-key"] == KEY


def shell(agent, command):
    return ("Bash", {"command": command}) if agent == "claude" else codex_shell(command)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_supervise_takes_the_agent_by_its_name_with_no_set_up_at_all(project, home, server, agent):
    def script(body):
        name = "one" if "Write 'one' to $HOME" in json.dumps(body) else "two"
        return "Done." if turn(body) else shell(agent, f"echo {name} > {name}")

    server.script = script
    features = ["Write 'one' to $HOME", "--write two"]
    cli(project, "supervise", "--agent", agent, "--name", "b", "--check", "cat one two", "--", *features)
    assert cli(project, "show", "b:one").stdout == "one\n"
    assert any(b"--write two" in each for each in server.sent)
    assert KEY in server.headers[0].get("x-api-key", server.headers[0].get("authorization"))
    assert not list(home.iterdir())


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_eval_lends_the_agent_to_an_image_that_has_none(project, home, server, tmp_path, owners, agent):
    root = make_root(tmp_path / "root")
    add_libraries(root, [shutil.which("claude")])
    server.script = [shell(agent, "echo 42 > answer"), "Done."]
    report = json_value(
        project, "eval", "harbor", make_task(tmp_path / "task"), "--image", root, "--agent", agent
    )
    assert (report["mean_reward"], report["usage"]["calls"]) == (1, 2), report
