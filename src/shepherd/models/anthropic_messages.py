"""`anthropic:NAME`: the Messages API."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from shepherd.models.caching import breakpoints
from shepherd.models.hosted import Hosted, StreamCut
from shepherd.models.protocol import Reply, Request
from shepherd.models.wire import Json, parsed, usage_of, with_raw
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, Usage

MAX_OUTPUT_TOKENS = 16_384
"""The limit on a reply when the task sets none. The API requires one."""
_FORMAT = "anthropic"
STOPS = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refusal"}


class AnthropicMessages(Hosted):
    provider = "anthropic"
    variables = "ANTHROPIC"
    default_url = "https://api.anthropic.com"

    def __init__(self, model: str) -> None:
        import anthropic

        super().__init__(model, anthropic, anthropic.AsyncAnthropic)

    def body(self, request: Request) -> Json:
        marked = breakpoints(request)
        system: list[Json] = []
        turns: list[Json] = []
        previous = ""
        for number, message in enumerate(request.messages):
            blocks = to_blocks(message)
            if number in marked:
                blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}
            if message.role == "system" and not turns:
                system += blocks
            elif message.role == previous == "tool":
                turns[-1]["content"] += blocks
            else:
                turns.append(
                    {"role": "assistant" if message.role == "assistant" else "user", "content": blocks}
                )
            previous = message.role
        tools = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters}
            for t in request.tools
        ]
        return {
            "max_tokens": request.max_output_tokens or MAX_OUTPUT_TOKENS,
            "temperature": request.temperature,
            "tools": tools or None,
            "system": system or None,
            "messages": turns,
        }

    def send(self, body: Json) -> Any:
        return self.client.messages.with_streaming_response.create(
            model=self.model, max_tokens=body["max_tokens"], messages=[], stream=True, extra_body=body
        )

    @staticmethod
    async def gather(events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        response: Json = {}
        usage: Json = {}
        blocks: dict[int, Json] = {}
        async for event in events:
            match event.get("type"):
                case "message_start":
                    response = event["message"]
                    usage = response.get("usage") or {}
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"]
                case "content_block_delta":
                    _extend(blocks[event["index"]], event["delta"])
                    if event["delta"]["type"] == "text_delta":
                        on_text(event["delta"]["text"])
                case "message_delta":
                    response |= event["delta"]
                    usage |= {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
        if not response.get("stop_reason"):
            raise StreamCut("no stop_reason")
        return {**response, "content": list(blocks.values()), "usage": usage}

    def read(self, response: Json, request: Request) -> Reply:
        blocks: list[Json] = response["content"]
        stop = STOPS.get(response["stop_reason"], "")
        if stop and blocks and blocks[-1]["type"] == "thinking" and not blocks[-1].get("signature"):
            blocks.pop()  # Cut off before it was signed, so it could never be sent back.
        calls = []
        for block in blocks:
            if written := block.pop("partial_json", ""):
                block["input"] = parsed(written)
            if block["type"] == "tool_use":
                arguments = written or codec.encode(block.setdefault("input", {})).decode()
                calls.append(ToolCall(block["name"], arguments, block["id"]))
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        if stop == "refusal":
            text = text or (response.get("stop_details") or {}).get("explanation") or ""
        message = Message("assistant", text, tuple(calls))
        return Reply(
            with_raw(message, _FORMAT, blocks, to_blocks(message)),
            read_usage(response),
            stop,
            {"response_id": response.get("id")},
        )


def read_usage(response: Json) -> Usage:
    usage = response.get("usage") or {}
    cached, stored = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    total = sum(count or 0 for count in (usage.get("input_tokens"), cached, stored))
    return usage_of(total, usage.get("output_tokens"), cached, stored)


def to_blocks(message: Message) -> list[Json]:
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": message.content}
        return [{**result, "is_error": True} if message.is_error else result]
    blocks = message.raw.get(_FORMAT) or [
        {"type": "text", "text": message.content},
        *(
            {"type": "tool_use", "id": _id(call.id), "name": call.name, "input": parsed(call.arguments)}
            for call in message.tool_calls
        ),
    ]
    # The API can reply with blank text or nothing at all, but accepts neither.
    kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    return [
        {**block, "id": _id(block["id"])} if block["type"] == "tool_use" else block for block in kept
    ] or [{"type": "text", "text": "[empty]"}]


def _id(call_id: str) -> str:
    """A call's id without the characters that this API rejects, which another provider's ids may hold."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _extend(block: Json, delta: Json) -> None:
    for key, value in delta.items():
        if key == "citation":
            block["citations"] = [*(block.get("citations") or ()), value]
        elif key != "type":
            block[key] = (block.get(key) or "") + value if isinstance(value, str) else value
