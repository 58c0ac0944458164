"""A task's options, prices and endpoints, for a wrapped agent."""

import pytest
from model_server import Answer, ModelServer
from models.support import commits, stream
from wrapping import HI, post, send

import shepherd as sp

CHAT = {"model": "own", "messages": HI}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.mark.parametrize(
    ("request_", "fields"),
    [
        (post("/v1/chat/completions", {**CHAT, "user": "me"}), {"reasoning_effort": "low"}),
        (
            post(
                "/v1/responses",
                {"input": "Hi.", "user": "me", "reasoning": {"effort": "max", "summary": "auto"}},
            ),
            {"reasoning": {"effort": "low", "summary": "auto"}},
        ),
        (post("/v1/messages", {**CHAT, "user": "me"}), {"output_config": {"effort": "low"}}),
        (
            post(
                "/v1beta/models/m:generateContent",
                {
                    "contents": [{"parts": [{"text": "Hi."}]}],
                    "generationConfig": {"thinkingConfig": {"thinkingBudget": 9}},
                },
            ),
            {"generationConfig": {"thinkingConfig": {"thinkingLevel": "low"}}},
        ),
    ],
)
async def test_effort_and_extra_change_the_agents_own_request(root, server, request_, fields):
    server.script = ["Hello."]
    await send(await root.fork(effort="low"), request_, extra={"user": None, "more": 1})
    (sent,) = server.requests
    assert sent.items() >= {**fields, "more": 1}.items() and "user" not in sent


async def test_a_model_that_takes_tools_only_in_responses_gets_them_there(root, server):
    server.script = ["Hello."]
    ((status, _),) = await send(
        root, post("/v1/chat/completions", {**CHAT, "tools": TOOLS}), model="openai:gpt-6-luna"
    )
    assert (status, server.paths) == (200, ["/v1/responses"])


async def test_a_model_with_its_own_endpoint_and_price(root, server, monkeypatch, tmp_path):
    with ModelServer([Answer("Hello.", input=1_000_000, output=0)]) as lab:
        (file := tmp_path / "models.toml").write_text(
            f'["openai:own"]\nbase_url = "{lab.url}/v1"\nprice = {{ input = 2, output = 1 }}'
        )
        monkeypatch.setenv("SHEPHERD_MODELS", str(file))
        await send(root, post("/v1/chat/completions", CHAT))
    assert (len(lab.requests), server.requests, root.usage.cost) == (1, [], 2)


async def test_a_write_to_the_one_hour_cache_costs_twice_the_input(root, server):
    usage = {"cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    server.script = [Answer("Hello.", input=1000, written=1000, output=0, usage=usage)]
    await send(root, post("/v1/messages", {**CHAT, "model": "claude-haiku-4-5", "stream": True}))
    assert root.usage.cost == pytest.approx(0.002)


@pytest.mark.parametrize("streams", [False, True])
async def test_the_agent_gets_an_error_for_a_reply_that_the_server_gave_up_on(root, server, streams):
    server.script = [Answer("Half a", stop="abort")]
    ((_, text),) = await send(root, post("/v1/chat/completions", {**CHAT, "stream": streams}))
    assert "gave up, with the reason abort" in text and '"abort"' not in text
    assert all(commit.event.error for commit in root.log() if commit.event.kind == "model.outcome")


async def test_an_error_before_the_streams_usual_end_is_no_reply(root, server):
    server.script = [
        stream({"choices": [{"delta": {"content": "Half"}}]}, {"error": {"message": "Gone."}}, "[DONE]")
    ]
    ((_, text),) = await send(root, post("/v1/chat/completions", {**CHAT, "stream": True}))
    (outcome,) = commits(root, "model.outcome")
    assert "Gone." in text and outcome.event.stop == "cut"


async def test_an_agents_image_is_in_the_trace(root, server):
    image = sp.ImageContent.of(b"GIF89a")
    server.script = ["Hello."]
    content = [{"type": "image_url", "image_url": {"url": image.data_url}}]
    await send(root, post("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}))
    assert root.messages()[0].images[0].data == b"GIF89a"
