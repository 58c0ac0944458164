"""The real Codex, Claude Code and Gemini CLI behind the gateway. They are in the directory $AGENT_BIN."""

import json
import shlex

import pytest
from helpers import commits
from model_server import codex_shell

import shepherd as sp

pytestmark = pytest.mark.usefixtures("home")


def codex(*settings):
    """With OpenAI as its provider, so that it tries WebSockets and compacts remotely."""
    flags = " ".join(f"-c {shlex.quote(each)}" for each in ("analytics.enabled=false", *settings))
    return sp.wrap(
        "CODEX_API_KEY=$OPENAI_API_KEY codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox "
        f"""-c model_provider=g -c "model_providers.g={{name='OpenAI',base_url='$OPENAI_BASE_URL'}}" {flags} 'Do it.'"""
    )


@pytest.mark.filterwarnings("ignore:.*parts of its request. reasoning, text.verbosity.$")
@pytest.mark.parametrize("model", [None, "anthropic:other"])
async def test_codex_has_its_tools_and_system_text_on_any_model(root, server, model):
    server.script = [codex_shell("echo 1 > a; echo made"), ("collaboration__list_agents", {}), "Done."]
    assert await root.run(codex().options(model=model)) == "Done.\n"
    assert await root.read("a") == b"1\n"
    first = commits(root, "model.intent")[0].event
    assert {"exec", "collaboration__spawn_agent"} <= {tool.name for tool in first.tools}
    assert {each.role for each in first.messages} == {"system", "user"}
    assert [each.event.name for each in commits(root, "tool.intent")] == [
        "exec",
        "collaboration__list_agents",
    ]
    made, listed = (each.event.result for each in commits(root, "tool.outcome"))
    assert "made" in made and "/root" in listed
    if model:
        asked = server.requests[0]
        assert asked["tools"][0]["input_schema"]["required"] == ["input"]
        assert "You are Codex" in json.dumps(asked["system"]) and asked["messages"][0]["role"] == "user"
