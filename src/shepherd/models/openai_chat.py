"""`openai:NAME`: Chat Completions, as served by OpenAI, vLLM, llama.cpp, Ollama, OpenRouter and others."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec.structs import asdict

from shepherd.models.caching import breakpoints
from shepherd.models.chat_fragments import CallFragments
from shepherd.models.hosted import Hosted, StreamCut
from shepherd.models.protocol import Reply, Request
from shepherd.models.wire import Json, openai_text, openai_usage, takes_breakpoints, valid_arguments, with_raw
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, Usage

_FORMAT = "openai-chat"
_APPENDED_FIELDS = frozenset(
    {
        "content",
        "refusal",
        "arguments",
        "input",
        "reasoning",
        "reasoning_content",
        "text",
        "summary",
        "signature",
    }
)


class OpenAIChat(Hosted):
    provider = "openai"
    variables = "OPENAI"
    default_url = "https://api.openai.com/v1"

    def __init__(self, model: str) -> None:
        import openai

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
                to_wire(message, None if marked is None else number in marked)
                for number, message in enumerate(request.messages)
            ],
        }

    def send(self, body: Json) -> Any:
        return self.client.chat.completions.with_streaming_response.create(
            model=self.model, messages=[], stream=True, extra_body=body
        )

    @staticmethod
    async def gather(events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        choices: dict[int, Json] = {}
        response: Json = {}
        fragments = CallFragments()
        async for event in events:
            fragments.mend(event)
            response.update(
                {key: event[key] for key in ("id", "created", "model", "usage") if event.get(key)}
            )
            for part in event.get("choices") or ():
                delta, index = part.get("delta") or {}, part.get("index") or 0
                choice = choices.setdefault(index, {"index": index, "message": {"role": "assistant"}})
                _extend(choice["message"], delta)
                if isinstance(delta.get("content"), str):
                    on_text(delta["content"])
                if part.get("finish_reason"):
                    choice["finish_reason"] = part["finish_reason"]
        if not choices or any("finish_reason" not in choice for choice in choices.values()):
            raise StreamCut("no finish_reason")
        for choice in choices.values():
            for call in choice["message"].get("tool_calls", ()):
                call.pop("index", None)
        return {**response, "object": "chat.completion", "choices": list(choices.values())}

    def read(self, response: Json, request: Request) -> Reply:
        choice = response["choices"][0]
        raw = {key: value for key, value in choice["message"].items() if value not in (None, [])}
        calls = []
        for number, call in enumerate(raw.get("tool_calls", ())):
            call["id"] = call.get("id") or f"call_{request.turn}_{number}"
            arguments = call["function"].get("arguments") or "{}"
            text = arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
            calls.append(ToolCall(call["function"]["name"], text, call["id"]))
            call["function"]["arguments"] = valid_arguments(calls[-1])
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
        stop = "length" if reason == "length" else ""
        if raw.get("refusal") or reason == "content_filter":
            stop = "refusal"
        return Reply(
            with_raw(message, _FORMAT, raw, to_wire(message)),
            read_usage(response),
            stop,
            {"response_id": response.get("id")},
        )


def read_usage(response: Json) -> Usage:
    return openai_usage(response, "prompt", "completion")


def to_wire(message: Message, marked: bool | None = None) -> Json:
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
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": valid_arguments(call)},
            }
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
        if isinstance(value, str) and key in _APPENDED_FIELDS:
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
