"""A wrapped agent's request on another provider's model."""

import json

import pytest
from wrapping import HI, post, send

import shepherd as sp

PNG = "iVBORw0KGgo="
URL = f"data:image/png;base64,{PNG}"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}
SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}

# Each request has an image and the same settings, in the form in which its own provider takes them.
IMAGES = {
    "openai": {"type": "image_url", "image_url": {"url": URL}},
    "openai-responses": {"type": "input_image", "image_url": URL, "detail": "auto"},
    "anthropic": SOURCE,
}
SETTINGS = {
    "openai": {
        "stop": ["END"],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
    },
    "openai-responses": {
        "tool_choice": {"type": "function", "name": "look"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA, "strict": False}},
    },
    "anthropic": {
        "stop_sequences": ["END"],
        "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
CHAT = {
    **SETTINGS["openai"],
    "tools": [{"type": "function", "function": {"name": "look"}}],
    "messages": [{"role": "user", "content": [IMAGES["openai"]]}],
}
RESPONSES = {
    **SETTINGS["openai-responses"],
    "tools": [{"type": "function", "name": "look"}],
    "input": [{"role": "user", "content": [IMAGES["openai-responses"]]}],
}
MESSAGES = {
    **SETTINGS["anthropic"],
    "tools": [{"name": "look", "input_schema": SCHEMA}],
    "messages": [
        *HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "look"} for id in "ab"]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": id, "content": [SOURCE]} for id in "ab"],
        },
    ],
}
GEMINI = {
    "generationConfig": {
        "stopSequences": ["END"],
        "responseMimeType": "application/json",
        "responseSchema": {**SCHEMA, "type": "OBJECT"},
    },
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["look"]}},
    "tools": [{"function_declarations": [{"name": "look"}]}],
    "system_instruction": {"parts": [{"text": "Be brief."}]},
    "contents": [{"parts": [{"inline_data": {"mime_type": "image/png", "data": PNG}}]}],
}


@pytest.mark.filterwarnings(
    "ignore:.*parts of its request. (generationConfig.stopSequences|stop_sequences)\\.$"
)
@pytest.mark.parametrize(
    ("api", "request_", "absent"),
    [
        ("anthropic", post("/v1/chat/completions", CHAT), ()),
        ("anthropic", post("/v1/responses", RESPONSES), ("stop_sequences",)),
        ("openai", post("/v1/messages", MESSAGES), ()),
        ("openai-responses", post("/v1/messages", MESSAGES), ()),
        ("openai", post("/v1beta/models/m:generateContent", GEMINI), ("parallel_tool_calls",)),
    ],
    ids=["chat", "responses", "messages", "messages-to-responses", "gemini"],
)
async def test_images_and_settings_are_carried_over(root, server, api, request_, absent):
    server.script = lambda body: "Hello."
    ((_, text),) = await send(root, request_, model=f"{api}:other")
    (sent,) = server.requests
    assert {name: sent.get(name) for name in SETTINGS[api]} == SETTINGS[api] | dict.fromkeys(absent)
    *earlier, last = sent.get("messages") or sent["input"]
    assert IMAGES[api].items() <= (last.get("content") or last["output"])[-1].items() and "Hello." in text
    if (api, request_[1]) == ("openai", "/v1/messages"):
        assert [each["role"] for each in earlier] == ["user", "assistant", "tool", "tool", "user"]


async def test_what_is_dropped_is_named_once(root, server):
    server.script = lambda body: "Hello."
    body = {
        "input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}],
        "tools": [{"type": "web_search"}],
        "tool_choice": "auto",
        "temperature": 0.5,
        "text": {"verbosity": "low"},
        "store": False,
    }
    requests = [post("/v1/responses", each) for each in (body, body, {**body, "top_p": 0.5})]
    with pytest.warns(UserWarning) as heard:
        await send(root, *requests, model="anthropic:other")
    assert [str(each.message).partition("request: ")[2] for each in heard] == [
        "the tool web_search, content of the type input_file, temperature, text.verbosity.",
        "top_p.",
    ]
    assert not server.requests[0].keys() & {"tools", "tool_choice", "temperature"}


LINKED = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


async def test_a_model_with_no_wire_format_gets_the_images_bytes_and_a_warning(root):
    model = sp.ScriptedModel(lambda request: f"Seen: {request.messages[0].images[0].base64}")
    body = {**CHAT, "messages": [{"role": "user", "content": [IMAGES["openai"], LINKED]}]}
    with pytest.warns(
        UserWarning,
        match="request: content of the type image_url, stop, tool_choice, parallel_tool_calls, resp",
    ):
        ((_, text),) = await send(root, post("/v1/chat/completions", body), model=model)
    assert f"Seen: {PNG}" in text


async def test_a_link_to_an_image_is_carried_over(root, server):
    server.script = ["Hello."]
    body = {"messages": [{"role": "user", "content": [LINKED]}]}
    await send(root, post("/v1/chat/completions", body), model="anthropic:other")
    assert server.requests[0]["messages"][-1]["content"][-1]["source"] == {
        "type": "url",
        **LINKED["image_url"],
    }


async def test_calls_come_back_in_the_form_of_their_tools(root, server):
    tools = [
        {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]},
        {"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "sleep"}]},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
    ]
    items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *HI]
    server.script = [[("exec", {"input": "1 + 1"}), ("clock__sleep", {"n": 1}), ("tool_search", {"n": 2})]]
    ((_, text),) = await send(root, post("/v1/responses", {"input": items}), model="anthropic:other")
    assert [tool["name"] for tool in server.requests[0]["tools"]] == ["exec", "clock__sleep", "tool_search"]
    assert [each["role"] for each in server.requests[0]["messages"]] == ["user"]
    keys = ("type", "namespace", "name", "input", "arguments")
    assert [tuple(item[key] for key in keys if key in item) for item in json.loads(text)["output"]] == [
        ("custom_tool_call", "functions", "exec", "1 + 1"),
        ("function_call", "clock", "sleep", '{"n": 1}'),
        ("tool_search_call", {"n": 2}),
    ]
