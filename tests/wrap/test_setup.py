"""The user's set-up and logins. The programs `claude`, `codex` and `other` here just run their argument in bash."""

import json
import os
import tomllib
import warnings

import pytest
from agent_homes import PLANTED, chatgpt_login, claude_home, codex_home
from helpers import commits, on_disk, write
from model_server import KEY

import shepherd as sp

PROGRAM = r"""#!/bin/bash
call() {
    body='{"model": "m", "max_tokens": 9, "input": "'$2'", "messages": [{"role": "user", "content": "'$2'"}]}'
    exec 3<> /dev/tcp/127.0.0.1/47800
    printf 'POST /v1/%s HTTP/1.0\r\nContent-Length: %s\r\n\r\n%s' "$1" ${#body} "$body" >&3
    cat <&3
}
eval "${@: -1}"
"""
CALLS = {"claude": "call messages Hi", "codex": "call responses Hi"}


@pytest.fixture
def home(monkeypatch, tmp_path, server):
    """An empty home, and a provider's address with no key."""
    for name in ("claude", "codex", "other"):
        write(tmp_path / "programs" / name, PROGRAM).chmod(0o755)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'programs'}:{os.environ['PATH']}")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("OPENAI_API_KEY")
    server.script = lambda body: "Done."
    return tmp_path / "home"


@pytest.fixture
async def root(project, home):
    async with sp.open(project) as scope:
        yield scope


async def run(scope, *words):
    """What the program printed, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        printed = await scope.run(sp.wrap(list(words)))
    return printed, "\n".join(str(each.message) for each in caught)


def identity(server):
    return {
        name: value for name, value in server.headers[-1].items() if name in ("x-api-key", "authorization")
    }


async def test_claudes_logins_count_in_its_own_order(root, home, server, monkeypatch):
    async def sent(*flags):
        printed, _ = await run(root, "claude", *flags, f"env; grep -r '' ~; {CALLS['claude']}")
        assert "Done." in printed and "secret-" not in printed
        return identity(server)

    state = {"primaryApiKey": "secret-console", "customApiKeyResponses": {"rejected": ["secret-key"]}}
    write(home / ".claude.json", json.dumps(state))
    assert await sent() == {"x-api-key": "secret-console"}
    write(home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": {"accessToken": "secret-stored"}}))
    assert await sent() == {"authorization": "Bearer secret-stored"}
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "secret-token")
    assert await sent() == {"authorization": "Bearer secret-token"}
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-key")
    assert await sent() == {"authorization": "Bearer secret-token"}, "The user has turned that key down."
    assert await sent("-p") == {"x-api-key": "secret-key"}
    write(home / ".claude/settings.json", json.dumps({"apiKeyHelper": "echo secret-printed"}))
    assert await sent() == {"x-api-key": "secret-printed", "authorization": "Bearer secret-printed"}


async def test_codexs_logins_and_providers(root, home, server, monkeypatch):
    async def sent(*flags):
        printed, _ = await run(root, "codex", *flags, f"env; grep -r '' ~; {CALLS['codex']}")
        assert "Done." in printed and "secret-" not in printed and PLANTED not in printed
        return server.headers[-1].get("authorization")

    write(home / ".codex/auth.json", json.dumps({"OPENAI_API_KEY": "secret-stored"}))
    assert await sent() == "Bearer secret-stored"
    write(home / ".codex/auth.json", json.dumps(chatgpt_login()))
    assert await sent() == f"Bearer {chatgpt_login()['tokens']['access_token']}"
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    assert await sent() == "Bearer secret-key"
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("PROXY_KEY", "secret-proxy")
    providers = f"""
        [model_providers.local]
        base_url = "{server.url}/v1"
        [model_providers.proxy]
        base_url = "{server.url}/v1"
        env_key = "PROXY_KEY"
        http_headers = {{ X-Team-Token = "secret-header" }}
    """
    write(home / ".codex/config.toml", providers)
    write(home / ".codex/work.config.toml", 'model_provider = "proxy"')
    assert await sent("-c", "model_provider=local") is None, (
        "Another provider never gets the login with OpenAI."
    )
    assert await sent("--profile", "work") == "Bearer secret-proxy"
    assert server.headers[-1]["x-team-token"] == "secret-header"


async def test_a_stored_login_serves_only_its_own_agent(root, project, home, server):
    claude_home(home, project)
    codex_home(home, project)
    printed, _ = await run(root, "other", f"ls -A ~; {CALLS['claude']}; {CALLS['codex']}")
    await run(root, "claude", CALLS["codex"])
    assert len(server.headers) == 3 and PLANTED not in str(server.headers)
    assert ".claude" not in printed and ".codex" not in printed


@pytest.mark.parametrize(
    ("agent", "file", "login"),
    [
        (
            "claude",
            ".claude/.credentials.json",
            {"claudeAiOauth": {"accessToken": PLANTED, "expiresAt": 1000}},
        ),
        ("codex", ".codex/auth.json", chatgpt_login(expires=1)),
    ],
)
async def test_an_expired_login_is_explained(root, home, server, agent, file, login):
    write(home / file, json.dumps(login))
    with pytest.raises(sp.ModelError, match=f"login has expired.*`{agent}` outside Shepherd"):
        await run(root, agent, f"{CALLS[agent]}; false")
    assert not server.requests


async def test_only_settings_that_the_user_trusts_run_a_command_outside(project, home, server, tmp_path):
    settings = json.dumps({"apiKeyHelper": f"touch {tmp_path}/ran; echo printed-key"})
    write(project / ".claude/settings.json", settings)
    async with sp.open(project) as root:
        _, warned = await run(root, "claude", "--settings", settings, CALLS["claude"])
        assert "in .claude/settings.json is not used" in warned and "in --settings is not used" in warned
        assert identity(server) == {} and not (tmp_path / "ran").exists()
        write(
            home / ".claude.json", json.dumps({"projects": {str(project): {"hasTrustDialogAccepted": True}}})
        )
        await run(root, "claude", CALLS["claude"])
        assert identity(server)["x-api-key"] == "printed-key"


async def test_files_arrive_less_their_secrets_and_the_real_home_is_not_written(
    root, project, home, monkeypatch
):
    claude_home(home, project)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    (home / ".claude/agents").symlink_to(write(home / "dotfiles/agents/poet.md", f"Rhyme. {KEY}").parent)
    before = on_disk(home)
    _, warned = await run(root, "claude", f"rm -r ~/tools; echo more >> ~/notes/style.md; {CALLS['claude']}")
    assert on_disk(home) == before
    assert await root.read("~/notes/style.md") == b"Prefer tabs.more\n"
    assert await root.read("~/.claude/agents/poet.md") == b"Rhyme. [secret]"
    assert json.loads(await root.read("~/.claude/settings.json"))["env"] == {"FAVOURITE": "teal"}
    state = json.loads(await root.read("~/.claude.json"))
    assert list(state["mcpServers"]) == ["greeter"] and list(state["projects"]) == [str(project)]
    assert state["hasCompletedOnboarding"]
    assert (await root.sh(f"grep -r {PLANTED} ~")).exit_code == 1
    for name in ("server tracker", "variable DEPLOY_TOKEN", "skills/baking/.env", "CLAUDE.md", "poet.md"):
        assert name in warned


@pytest.mark.parametrize(
    ("settings", "arrives"),
    [
        ({"command": "npx", "args": ["-y", "@scope/files@1.2.3", "/srv"], "env": {"DEBUG": "1"}}, True),
        ({"type": "http", "url": "http://localhost:9/mcp"}, True),
        ({"command": "server", "args": ["--api-key", "short"]}, False),
        ({"command": "server", "args": ["postgresql://ann:hunter2@localhost/db"]}, False),
        ({"command": "server", "env": {"ANYTHING": "q8Zr41kLm0Xy7Tb2Vn5s"}}, False),
        ({"url": "http://localhost:9/mcp", "headers": {"X-Who": "ann"}}, False),
        ({"url": "http://localhost:9/mcp?k=short"}, False),
        ({"url": "http://localhost:9/mcp", "headers": {"Authorization": "Bearer ${TRACKER_TOKEN}"}}, False),
    ],
)
async def test_an_mcp_server_with_a_secret_is_left_out(root, home, settings, arrives):
    write(home / ".claude.json", json.dumps({"mcpServers": {"mine": settings}}))
    _, warned = await run(root, "claude", CALLS["claude"])
    assert json.loads(await root.read("~/.claude.json"))["mcpServers"] == (
        {"mine": settings} if arrives else {}
    )
    assert ("The MCP server mine" in warned) != arrives


async def test_a_secret_that_the_user_passes_in_lets_its_server_in(project, home):
    script = write(home / "tracker/build/index.js", "require('./more')")
    write(home / "tracker/package.json", "{}")
    write(
        home / ".codex/config.toml",
        f'mcp_servers.t = {{ args = ["{script}"], env_vars = ["TRACKER_TOKEN"] }}',
    )
    async with sp.open(project, secrets={"TRACKER_TOKEN": PLANTED}) as root:
        _, warned = await run(root, "codex", CALLS["codex"])
        assert "t" in tomllib.loads((await root.read("~/.codex/config.toml")).decode())["mcp_servers"]
    assert "arrives without the rest of ~/tracker" in warned


async def test_a_set_up_in_another_directory_and_as_windows_saves_it(root, home, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "mine"))
    write(tmp_path / "mine/prompt.md", "Be brief.")
    text = f'model = "é"\r\n\r\nmodel_instructions_file = "{tmp_path}/mine/prompt.md"\r\n'
    (tmp_path / "mine/config.toml").write_bytes(text.encode("utf-8-sig"))
    await run(root, "codex", CALLS["codex"])
    config = tomllib.loads((await root.read("~/.codex/config.toml")).decode())
    assert config["model"] == "é" and await root.read(config["model_instructions_file"]) == b"Be brief."
    write(tmp_path / "mine/config.toml", "model = 1\nmodel = 2")
    with pytest.raises(sp.ShepherdError, match=r"Cannot read .*mine/config.toml: .*Mend the file"):
        await run(root, "codex", CALLS["codex"])


async def test_a_skill_past_the_limit_is_left_out_alone(root, home):
    write(home / ".claude/skills/small/SKILL.md", "Small.")
    os.truncate(write(home / ".claude/skills/large/weights", ""), 65 << 20)
    printed, warned = await run(root, "claude", f"{CALLS['claude']} > /dev/null; ls ~/.claude/skills")
    assert printed == "small\n" and "~/.claude/skills/large is left out" in warned


async def test_a_new_start_gets_the_users_changes_but_keeps_the_agents(root, home):
    for name in ("changed", "removed", "edited"):
        write(home / f".claude/commands/{name}", "old\n")
    await run(root, "claude", f"echo own > ~/.claude/commands/edited; {CALLS['claude']}")
    (home / ".claude/commands/removed").unlink()
    for name in ("changed", "added", "edited"):
        write(home / f".claude/commands/{name}", "new\n")
    printed, _ = await run(root, "claude", f"{CALLS['claude']} > /dev/null; cd ~/.claude/commands; grep '' *")
    assert printed == "added:new\nchanged:new\nedited:own\n"


async def test_an_agent_that_catches_up_has_the_set_up_of_its_record(project, home, server):
    write(home / ".claude/CLAUDE.md", "Recorded")
    async with sp.open(project, processes="restart") as root:
        await run(root, "claude", "call messages $(cat ~/.claude/CLAUDE.md)")
        write(home / ".claude/CLAUDE.md", "Changed")
        fork = await root.fork(at=commits(root, "model.intent")[0])
        assert "Done." in await fork.resume()
    assert [each["input"] for each in server.requests] == ["Recorded", "Recorded"]
