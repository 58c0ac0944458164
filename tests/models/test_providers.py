"""Each provider, through its real SDK, against a server that keeps that provider's rules."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
from model_server import KEY, Answer, ModelServer, Raw, fault
from models.support import bash, commits, complete, in_turn, prompt_bytes, question, stream, work

import shepherd as sp
from shepherd.models.providers import PROVIDERS
from shepherd.models.windows import context_window
from shepherd.trace.messages import ToolSpec

DOCS = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
DOCUMENTED = re.findall(
    r"^\| [^|]+ \| `([a-z-]+:[^`]+)` \|", DOCS.partition("## Providers")[2].partition("\n## ")[0], re.M
)
TOOLS = (ToolSpec("bash", "Run it.", {"type": "object"}),)
SCRIPT = [bash("echo one > note"), bash("cat note"), "Done."]


def test_the_docs_table_has_every_provider_but_those_for_training():
    documented = {model.partition(":")[0] for model in DOCUMENTED}
    assert documented == PROVIDERS.keys() - {"hf", "vllm", "sglang", "llamacpp", "tinker"}


@pytest.mark.parametrize("model", DOCUMENTED)
async def test_a_documented_model_calls_a_tool_forks_and_resumes(project, server, reach, model):
    server.script = SCRIPT
    async with sp.open(project, model=reach(model), effort="low") as root:
        with pytest.raises(sp.LimitExceeded):
            await root.run(work.options(max_turns=2, temperature=1, seed=1, max_output_tokens=999))
        await root.fork(commits(root, "model.intent")[1], name="later")
    async with sp.open(project, branch="later") as fork:
        assert await fork.resume(work.options(max_turns=None)) == "Done."
        assert await fork.read("note") == b"one\n"
        assert (fork.usage.cost is None) == model.startswith(("ollama:", "local:"))
    assert (context_window(model) is None) == model.startswith(("ollama:", "local:"))
    assert prompt_bytes(server.sent[2]) == prompt_bytes(server.sent[1])
    assert all(re.search(rb'effort": ?"low"', sent) and b"999" in sent for sent in server.sent)
    assert KEY in str(server.headers[-1]) and server.refused == []


@pytest.mark.parametrize(
    "model",
    [
        "gemini:gemini-3.8-flash",
        "deepseek:deepseek-v4-pro",
        "openai:gemini-3.8-flash",
        "openai:deepseek-v4-pro",
    ],
)
@pytest.mark.parametrize("provider", ["anthropic"])
async def test_another_providers_turns_get_what_the_server_requires(scope, server, reach, model):
    server.script = SCRIPT
    await scope.run(work)
    assert await (await scope.fork(commits(scope, "model.intent")[2], model=reach(model))).resume() == "Done."
    assert server.refused == []


async def test_a_servers_own_signature_and_reasoning_go_back_as_they_came(server, reach):
    call = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    signed = {**call, "extra_content": {"google": {"thought_signature": "c2ln"}}}
    own = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [signed, call]}
    server.script = lambda body: "Done."
    for model in ("gemini:gemini-3.8-flash", "deepseek:deepseek-v4-pro"):
        await complete(
            reach(model), [sp.Message("user", "Hi."), sp.Message("assistant", raw={"openai-chat": own})]
        )
        assert server.requests[-1]["messages"][1] == own


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("openai:gpt-6-luna", {"max_completion_tokens"}),
        ("openai:mine", {"max_completion_tokens", "max_tokens"}),
        ("ollama:mine", {"max_tokens"}),  # https://github.com/ollama/ollama/blob/main/openai/openai.go
    ],
)
async def test_the_output_limit_is_in_a_field_that_the_server_reads(server, reach, model, fields):
    server.script = ["Done."]
    await complete(reach(model), max_output_tokens=7)
    assert {name for name, value in server.requests[0].items() if value == 7} == fields


async def test_claude_has_room_to_think(server):
    server.script = ["Done."]
    for name in ("claude-sonnet-5-6", "claude-haiku-4-5", "claude-opus-4-20250514"):
        await complete(f"anthropic:{name}")
    assert [body["max_tokens"] for body in server.requests] == [64_000, 64_000, 16_384]


async def test_an_option_that_a_model_lacks_is_left_out_and_named_once(project, server, caplog):
    server.script = SCRIPT
    for model in ("anthropic:claude-sonnet-5-6", "openai:gpt-6-luna"):
        caplog.clear()
        async with sp.open(project, model=model) as root:
            assert await root.run(work.options(temperature=0)) == "Done."
            assert [each.info["omitted"] for each in commits(root, "model.outcome")] == [["temperature"]] * 3
        assert caplog.text.count(f"{model} does not get the option temperature") == 1
    assert len(server.refused) == 1  # Only OpenAI's refusal says which of its models take one.


@pytest.mark.parametrize("provider", ["openai"])
@pytest.mark.parametrize("model", ["azure:mine", "deepseek", "gemini"])
async def test_a_rule_that_no_name_gives_away_is_learnt_from_one_refusal(
    scope, server, reach, monkeypatch, model
):
    server.script = SCRIPT
    await scope.run(work)
    if ":" not in model:
        path = {"deepseek": "/deepseek/v1", "gemini": "/v1beta/openai"}[model]
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + path)
    fork = await scope.fork(
        commits(scope, "model.intent")[1], model=reach(model if ":" in model else "openai:mine")
    )
    assert await fork.resume() == "Done."
    assert len(server.refused) == (2 if model == "gemini" else 1)


async def test_a_deployment_of_gpt_6_moves_to_responses_and_is_priced_as_that(server, reach):
    said = "Function tools with reasoning_effort are not supported. To use function tools, use /v1/responses."
    in_turn(server, fault(400, said), "Done.", Answer("Done.", input=1_000_000, output=0, model="gpt-4o"))
    await complete(reach("azure:mine"), tools=TOOLS)
    assert server.paths == ["/openai/v1/chat/completions", "/openai/v1/responses"]
    assert (await complete("azure:mine")).usage.cost == pytest.approx(2.5)


async def test_a_proxy_without_responses_gets_tools_with_no_reasoning(server):
    server.script, server.unserved, notices = ["Done."], {"/v1/responses"}, []
    await complete("openai:gpt-5.6-luna", tools=TOOLS, on_notice=notices.append)
    assert server.requests[0]["reasoning_effort"] == "none" and "does not get to reason" in notices[0]
    with pytest.raises(sp.ModelError, match="does not support 'none'"):
        await complete("openai:gpt-6-astra", tools=TOOLS)


async def test_a_prompt_that_ollama_cut_is_a_full_context(server, reach):
    choice = {"delta": {"content": "Done."}, "finish_reason": "stop"}
    server.script = [
        stream({"system_fingerprint": "fp_ollama", "choices": [choice], "usage": {"prompt_tokens": 4096}})
    ]
    await complete(reach("ollama:mine"), [sp.Message("user", "word " * 4000)])
    with pytest.raises(
        sp.LimitExceeded, match=r"cut a prompt of 5000 words to 4096 tokens.*OLLAMA_CONTEXT_LENGTH"
    ):
        await complete("ollama:mine", [sp.Message("user", "word " * 5000)])


async def test_anthropics_other_logins(server, monkeypatch, tmp_path):
    server.script = ["Done."]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-token-for-tests")
    await complete("anthropic:test")
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN")
    for folder, content in (
        ("configs", {"authentication": {"type": "user_oauth"}}),
        (
            "credentials",
            {
                "type": "oauth_token",
                "access_token": "from-the-profile",
                "expires_at": int(time.time()) + 3600,
            },
        ),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "work.json").write_text(json.dumps(content))
        (tmp_path / folder / "work.json").chmod(0o600)
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_PROFILE", "work")
    await complete("anthropic:test")
    assert [each["authorization"] for each in server.headers] == [
        "Bearer a-token-for-tests",
        "Bearer from-the-profile",
    ]


async def test_bedrock_signs_and_its_session_token_stays_out_of_errors(server, reach):
    server.script = [
        Raw(403, {"message": f"The canonical string should have been x-amz-security-token:{KEY}"})
    ]
    with pytest.raises(sp.ModelError, match=r"x-amz-security-token:\[key\]\). Check your login"):
        await complete(reach("bedrock:test"))
    assert server.headers[0]["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIATEST/")


async def test_a_query_in_a_base_url_stays_a_query(server, reach, monkeypatch):
    server.script = ["Done."]
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/openai/deployments/mine?api-version=2025-04-01")
    await complete("openai:gpt-4.1")
    reach("azure:")
    monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01")
    await complete("azure:mine")
    assert server.paths == ["/openai/deployments/mine/chat/completions?api-version=2025-04-01"] * 2
    assert server.headers[1]["api-key"] == KEY


async def test_an_entra_token_is_renewed(project, server, monkeypatch, tmp_path):
    """The only credential that azure-identity may try is this stand-in for `az`, whose tokens expire at once."""
    (az := tmp_path / "az").write_text(
        """#!/bin/sh\necho "{\\"accessToken\\": \\"token-$$\\", \\"expires_on\\": 1}"\n"""
    )
    az.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    server.script = SCRIPT
    async with sp.open(project, model="azure:gpt-4.1") as root:
        assert await root.run(work) == "Done."
    tokens = {each["authorization"] for each in server.headers}
    assert len(tokens) == 3 and all(each.startswith("Bearer token-") for each in tokens)


async def test_a_filtered_prompt_names_its_category_and_the_way_out(server, reach):
    results = {"hate": {"filtered": False}, "jailbreak": {"filtered": True}}
    error = {
        "code": "content_filter",
        "message": "Filtered.",
        "innererror": {"content_filter_result": results},
    }
    server.script = [Raw(400, {"error": error})]
    with pytest.raises(sp.ModelError, match=r"refused the prompt \(jailbreak\).*fork before that step"):
        await complete(reach("azure:gpt-4.1"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("model", "variable", "says"),
    [
        ("azure:x", "AZURE_OPENAI_ENDPOINT", "Set AZURE_OPENAI_ENDPOINT"),
        ("bedrock:x", "AWS_REGION", "AWS_REGION"),
        ("vertex:x", "CLOUD_ML_REGION", "CLOUD_ML_REGION"),
        ("vertex:x", "ANTHROPIC_VERTEX_PROJECT_ID", "Set ANTHROPIC_VERTEX_PROJECT_ID"),
    ],
)
async def test_a_missing_setting_of_a_cloud_is_named(reach, monkeypatch, model, variable, says):
    reach(model)
    monkeypatch.delenv(variable)
    with pytest.raises(sp.ModelError, match=says):
        await complete(model)


async def test_a_missing_extra_is_named(reach, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(sp.ModelError, match=r"needs boto3\. Install Shepherd with its bedrock extra"):
        await complete(reach("bedrock:x"))


async def test_a_worker_on_a_server_of_ones_own_has_an_advisor_at_openai(
    project, server, models_file, monkeypatch
):
    @sp.task
    async def advised() -> list[str]:
        return [
            await question(),
            await sp.ask("Well?", model="openai:gpt-4.1"),
            await sp.ask("So?", model="openai:near"),
        ]

    server.script = ["Advice."]
    monkeypatch.setenv("LAB_KEY", "the-key-of-the-lab")
    with ModelServer(["Work."]) as lab:
        models_file(
            f'[lab]\nprovider = "openai"\nbase_url = "{lab.url}/v1"\nkey_variable = "LAB_KEY"\n'
            f'["openai:near"]\nbase_url = "{lab.url}/v1"\n'
        )
        async with sp.open(project, model="lab:Qwen/Qwen3-8B") as root:
            assert await root.run(advised) == ["Work.", "Advice.", "Work."]
            record = repr([(commit.event, commit.info) for commit in root.log()])
    assert [each["authorization"] for each in lab.headers] == ["Bearer the-key-of-the-lab", "Bearer none"]
    assert [body["model"] for body in (*lab.requests, *server.requests)] == [
        "Qwen/Qwen3-8B",
        "near",
        "gpt-4.1",
    ]
    assert "lab:Qwen" in record and "the-key-of-the-lab" not in record and lab.url not in record


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[openai:test]", "cannot be used: Expected.*with the quotes"),
        ('[openai]\napi_key = "sk-secret"', r"in \[openai\], .* unknown field `api_key`"),
        ('[openai]\nkey_variable = "sk-secret"', "key_variable"),
        ("[openai]\nprice = {input = -1, output = 1}", "price.input"),
        ("[openai]\nprice = {input = nan, output = 1}", "price.input"),
        ('[lab]\nprovider = "openai"', r"\[lab\] needs a base_url"),
        ('["lab:x"]\nwait = 1', "there is no provider lab"),
        ('[openai]\nprovider = "gemini"', "cannot set provider"),
        ('[openai]\nbase_url = "here"', "base_url in .* is not a URL"),
        ('[openai]\nkey_variable = "LAB_KEY"\nbase_url = "{url}"', "LAB_KEY is not set"),
        ('[openai]\nkey_variable = "LAB_KEY"', "LAB_KEY is not set"),
    ],
)
async def test_a_mistake_in_the_users_file_is_named(server, models_file, text, says):
    models_file(text.replace("{url}", server.url))
    with pytest.raises(sp.ModelError, match=says) as raised:
        await complete("openai:test")
    assert "sk-secret" not in str(raised.value)


async def test_the_docs_example_of_the_file_loads_as_windows_saves_it(server, models_file):
    example = re.search(r"```toml\n(.*?)```", DOCS, re.S)[1]
    models_file("\ufeff" + example.replace("\n", "\r\n"))
    server.script = [Answer("Done.", input=1_000_000, output=0)]
    assert (await complete("openai:my-fine-tune")).usage.cost == pytest.approx(3)
