"""The user's MCP servers as the agent's tools. The servers are real processes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import call, cli, commits, png, processes_with
from models.support import tool_results, work

import shepherd as sp
from shepherd.runtime.agent.mcp.settings import Settings
from shepherd.trace import codec

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
SECRET = "hunter2-0123456789"


def settings(tmp_path, **server):
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"desk": server}}))
    return path


def recorded(log):
    return b"".join(codec.encode((commit.event, commit.info)) for commit in log).decode()


async def test_calls_are_recorded_without_secrets_and_a_replay_starts_no_server(
    project, tmp_path, monkeypatch
):
    def reply(request):
        names = {tool.description: tool.name for tool in request.tools}
        send, look, fail = (names[each] for each in ("Send a mail.", "Look at the screen.", "Go wrong."))
        return [[call(fail), call(fail, fatally=True), call(send, text="Hello."), call(look)], "Done."][
            request.turn
        ]

    monkeypatch.setenv("FROM_OUTSIDE", SECRET)
    (tmp_path / "screen.png").write_bytes(png())
    env = {"MAIL_TOKEN": "${FROM_OUTSIDE}", "MARK": f"mark-{tmp_path}"}
    path = settings(tmp_path, command=SERVER[0], args=SERVER[1:], env=env, cwd=str(tmp_path))
    async with sp.open(project, branch="b", model=sp.ScriptedModel(reply)) as scope:
        assert await scope.run(work.options(tools=[sp.mcp_tools(path)])) == "Done."
        failed, died, sent, seen = (each for each in scope.messages() if each.role == "tool")
        assert failed.is_error and "The token [secret] has expired." in failed.content
        assert died.is_error and "The MCP server desk failed" in died.content
        assert sent.content == "Sent with [secret]."
        assert [image.data for image in seen.images] == [png()]
        assert [each.event.tier for each in commits(scope, "tool.intent")[-2:]] == [
            "irreversible",
            "reversible",
        ]
        assert SECRET not in recorded(scope.log())
        assert processes_with(env["MARK"], "environ")
    assert not processes_with(env["MARK"], "environ")
    path.unlink()
    assert "replays as recorded" in cli(project, "replay", "b").stdout
    assert (tmp_path / "outbox").read_text() == "Hello.\n"


def test_a_server_over_http_from_the_command_line_and_after_a_resume(project, tmp_path, server):
    server.script = [("bash", {"command": "true"}), ("mcp__desk__whoami", {}), "Done."]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        path = settings(tmp_path, type="http", url=url, headers={"Authorization": f"Bearer {SECRET}"})
        with subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()]) as process:
            try:
                start = ["run", "Ask.", "--name", "b", "--model", "openai:test", "--mcp", path]
                assert "1 turns" in cli(project, *start, "--max-turns", "1", status=1).stderr
                cli(project, "export", "b", "--format", "bundle", "-o", tmp_path / "bundle")
                cli(project, "resume", "b", "--max-turns", "9")
            finally:
                process.kill()
    assert tool_results(server.requests[-1])[-1][1] == "You are [secret]."
    with sp.Store(project) as store:
        assert SECRET not in recorded(store.log("b"))

    (other := tmp_path / "other").mkdir()
    cli(other, "import", tmp_path / "bundle")
    done = cli(other, "resume", "b", "--max-turns", "9", "--model", "openai:test", status=1)
    assert "imported, so its MCP servers are not started" in done.stderr


async def test_a_server_that_does_not_start_leaves_the_task_unfinished(project, tmp_path):
    path = settings(tmp_path, command="sh", args=["-c", "echo bad key $KEY >&2"], env={"KEY": SECRET})
    async with sp.open(project, model=sp.ScriptedModel(["Done."])) as scope:
        with pytest.raises(sp.ShepherdError, match=r"server desk cannot be used .*bad key \[secret\]"):
            await scope.run(work.options(tools=[sp.mcp_tools(path)]))
        settings(tmp_path, command="sh", disabled=True)
        assert await scope.resume() == "Done."


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mcpServers": {},}', "not valid JSON.*line 1"),
        ("[]", 'no "mcpServers"'),
        ('{"mcpServers": {"a": {}}}', 'either a "command" or a "url"'),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "server a .* is not valid.*args"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET_ANYWHERE}"}}}', "NOT_SET_ANYWHERE}, which is not set"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(sp.ShepherdError, match=cause):
        sp.mcp_tools(tmp_path / "mcp.json")


@pytest.mark.parametrize(
    "server",
    [
        {"command": "x", "args": ["--api-key", SECRET, "/srv/project"]},
        {"command": "x", "args": [f"--token={SECRET}"], "env": {"ROOT": "/srv/project"}},
        {"command": "x", "args": [f"postgres://me:{SECRET}@localhost/db"]},
        {"url": f"http://localhost/mcp?key={SECRET}"},
    ],
)
def test_a_secret_is_known_wherever_the_settings_hold_it(tmp_path, server):
    assert (
        Settings(str(settings(tmp_path, **server))).redact(f"{SECRET} /srv/project")
        == "[secret] /srv/project"
    )
