"""`openai:NAME`: Chat Completions, as served by OpenAI, vLLM, llama.cpp, Ollama, OpenRouter and others."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

import openai
from msgspec.structs import asdict

from shepherd.models.caching import breakpoints
from shepherd.models.hosted import Hosted, StreamCut
from shepherd.models.protocol import Reply, Request
from shepherd.models.wire import Json, keeping, openai_text, sendable, takes_breakpoints, usage_of
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall

_FORMAT = "openai-chat"
_GROWING = frozenset(
    {"content", "refusal", "arguments", "reasoning", "reasoning_content", "text", "summary", "signature"}
)


class OpenAIChat(Hosted):
    provider = "openai"
    variables = "OPENAI"
    default_url = "https://api.openai.com/v1"

    def __init__(self, model: str) -> None:
        super().__init__(model, openai, openai.AsyncOpenAI)

    def body(self, request: Request) -> Json:
        marked = breakpoints(request) if takes_breakpoints(self.model) else None
        tools = [{"type": "function", "function": asdict(tool)} for tool in request.tools]
        return {
            "stream_options": {"include_usage": True},
            "temperature": request.temperature,
            "seed": request.seed,
            "max_completion_tokens": request.max_output_tokens,
            "prompt_cache_key": request.cache_key or None,
            "tools": tools or None,
            "messages": [
                _wire(message, None if marked is None else number in marked)
                for number, message in enumerate(request.messages)
            ],
        }

    def send(self, body: Json) -> Any:
        return self.client.chat.completions.with_streaming_response.create(
            model=self.model, messages=[], stream=True, extra_body=body
        )

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        choice: Json = {"message": {"role": "assistant"}}
        response: Json = {"choices": [choice]}
        async for event in events:
            response.update({key: event[key] for key in ("id", "usage") if event.get(key)})
            for part in event.get("choices") or ():
                delta = part.get("delta") or {}
                _extend(choice["message"], delta)
                if isinstance(delta.get("content"), str):
                    on_text(delta["content"])
                if part.get("finish_reason"):
                    choice["finish_reason"] = part["finish_reason"]
        if "finish_reason" not in choice:
            raise StreamCut("no finish_reason")
        for call in choice["message"].get("tool_calls", ()):
            call.pop("index", None)
        return response

    def read(self, response: Json, request: Request) -> Reply:
        choice = response["choices"][0]
        raw = {key: value for key, value in choice["message"].items() if value not in (None, [])}
        calls = []
        for number, call in enumerate(raw.get("tool_calls", ())):
            call["id"] = call.get("id") or f"call_{request.turn}_{number}"
            arguments = call["function"].get("arguments") or "{}"
            text = arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
            calls.append(ToolCall(call["function"]["name"], text, call["id"]))
            call["function"]["arguments"] = sendable(calls[-1])
            call.setdefault("type", "function")
        content = raw.get("content") or raw.get("refusal") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        if not calls:
            raw.setdefault("content", "")
        elif not content:
            raw.pop("content", None)
        message = Message("assistant", content, tuple(calls))
        reason = choice.get("finish_reason")
        refused = raw.get("refusal") or reason == "content_filter"
        usage = response.get("usage") or {}
        details = usage.get("prompt_tokens_details") or {}
        counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
        cached = (details.get("cached_tokens"), details.get("cache_write_tokens"))
        return Reply(
            keeping(message, _FORMAT, raw, _wire(message)),
            usage_of(*counts, *cached),
            "refusal" if refused else "length" if reason == "length" else "",
            {"response_id": response.get("id")},
        )


def _wire(message: Message, marked: bool | None = None) -> Json:
    if _FORMAT in message.raw:
        return dict(message.raw[_FORMAT])
    wire: Json = {"role": message.role}
    if message.content or not message.tool_calls:
        wire["content"] = openai_text(
            message.content, "text", None if message.role == "assistant" else marked
        )
    if message.role == "tool":
        wire["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        wire["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": sendable(call)}}
            for call in message.tool_calls
        ]
    return wire


def _continues(item: Json, piece: Json) -> bool:
    """Some servers give every item the same index, so a new id or type starts a new item too."""
    return item.get("index") == piece["index"] and all(
        item[key] == piece[key] for key in ("id", "type") if item.get(key) and piece.get(key)
    )


def _extend(whole: Json, delta: Json) -> None:
    """Add a streamed piece. Text grows, list items are matched by their `index`, other values are set."""
    for key, value in delta.items():
        if isinstance(value, str) and key in _GROWING:
            whole[key] = whole.get(key, "") + value
        elif isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            items = whole.setdefault(key, [])
            for item in value:
                indexed = isinstance(item, dict) and "index" in item
                if indexed and (same := [each for each in items if _continues(each, item)]):
                    _extend(same[-1], item)
                else:
                    items.append({k: v for k, v in item.items() if v is not None} if indexed else item)
        elif value not in (None, ""):
            whole[key] = value
