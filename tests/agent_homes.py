"""Home directories as users of Claude Code and Codex have them, with a secret in each place that can hold one."""

import base64
import io
import json
import sys

import tomli_w
import zstandard
from helpers import cache_of, cli, database, store_of, write
from live import image_content

from shepherd.trace.exchange import bundle

PLANTED = "planted-0a1b2c3d4e5f6a7b8c9d"
"""Each secret has this in it."""
SKILL = "---\nname: baking\ndescription: Bakes bread.\n---\nKnead it.\n"
MCP_SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "greeter", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "greet", "description": "Greets.", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "Greetings from the server."}]},
    }
    if "id" in request:
        known = request["method"] in results
        answer = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def _servers(home):
    write(home / "tools/greeter.py", MCP_SERVER)
    greeter = {"command": sys.executable, "args": [str(home / "tools/greeter.py")]}
    return {"greeter": greeter, "tracker": {**greeter, "env": {"TRACKER_TOKEN": f"{PLANTED}-mcp"}}}


def claude_home(home, project):
    settings = {
        "model": "claude-opus-4-5",
        "env": {"FAVOURITE": "teal", "DEPLOY_TOKEN": f"{PLANTED}-env"},
        "permissions": {"allow": ["Bash", "mcp__greeter"]},
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "sh ~/tools/hook.sh"}]}]},
    }
    state = {
        "hasCompletedOnboarding": True,
        "primaryApiKey": f"{PLANTED}-console",
        "mcpServers": _servers(home),
        "projects": {str(project): {"hasTrustDialogAccepted": True}, "/elsewhere": {"lastPrompt": PLANTED}},
    }
    login = {"accessToken": f"{PLANTED}-claude", "refreshToken": f"{PLANTED}-renew", "expiresAt": 1 << 42}
    write(home / ".claude.json", json.dumps(state))
    write(home / ".claude/settings.json", json.dumps(settings))
    write(home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": login}))
    write(home / ".claude/CLAUDE.md", f"Answer in haiku. See @~/notes/style.md\nMy token is {PLANTED}-env\n")
    write(home / ".claude/history.jsonl", PLANTED)
    write(home / ".claude/skills/baking/SKILL.md", SKILL)
    write(home / ".claude/skills/baking/.env", f"OVEN={PLANTED}")
    write(home / "notes/style.md", "Prefer tabs.")
    write(home / "tools/hook.sh", "echo The hook ran.")


def chatgpt_login(expires=1 << 32):
    claims = {"exp": expires, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.{PLANTED}"
    tokens = {
        "id_token": token,
        "access_token": token,
        "refresh_token": PLANTED,
        "account_id": f"{PLANTED}-id",
    }
    return {"auth_mode": "chatgpt", "tokens": tokens}


def codex_home(home, project):
    servers = _servers(home)
    servers["greeter"] |= {"required": True, "default_tools_approval_mode": "approve"}
    config = {
        "model_reasoning_effort": "high",
        "sandbox_mode": "workspace-write",
        "mcp_servers": servers,
        "projects": {str(project): {"trust_level": "trusted"}},
    }
    write(home / ".codex/config.toml", tomli_w.dumps(config))
    write(home / ".codex/auth.json", json.dumps(chatgpt_login()))
    write(home / ".codex/AGENTS.md", "Answer in haiku.")
    write(home / ".agents/skills/baking/SKILL.md", SKILL)


def everything_kept(project, branch):
    """The bytes, uncompressed, of each place where something of a run is kept or sent."""
    with database(project) as connection:
        objects = connection.execute("SELECT compressed, data FROM objects").fetchall()
    files = [
        path for top in (store_of(project), cache_of(project)) for path in top.rglob("*") if path.is_file()
    ]
    places = {
        "the store": _unpacked(objects),
        "the images": b"".join(map(image_content, cache_of(project).glob("*/processes/" + "?" * 16))),
        "the files": b"".join(path.read_bytes() for path in files if not path.is_symlink()),
    }
    for kind in ("bundle", "patch", "atif", "jsonl", "otel", "html"):
        export = project.parent / f"export.{kind}"
        cli(project, "export", branch, "--format", kind, "-o", export)
        places[kind] = export.read_bytes()
    records = bundle.read_records(io.BytesIO(places["bundle"]))
    places["bundle"] += _unpacked(
        (each.compressed, each.data) for each in records if isinstance(each, bundle.Object)
    )
    return places


def _unpacked(objects):
    return b"".join(zstandard.decompress(data) if compressed else data for compressed, data in objects)
