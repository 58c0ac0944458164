"""Anthropic's Messages."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.caching import markers
from shepherd.models.dialects.base import ClientDialect, as_arguments, text_of
from shepherd.models.dialects.images import images_in
from shepherd.models.protocol import Reply, Request
from shepherd.models.providers import Profile
from shepherd.models.streams import StreamCut, framed
from shepherd.models.wire import Json, parsed, usage_of, with_marker, with_raw
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, Usage

_FORMAT = "anthropic"
_STOPS = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refusal"}
_UNFINISHED = ("pause_turn", "schema_enforcement_failed")
"""A wrapped agent deals with these reasons by itself. Shepherd's own calls ask again."""
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Gathered(dict[str, Any]):
    """A response from a stream. `written` has each call's arguments as the model wrote them, which may be no JSON."""

    def __init__(self, response: Json, written: Json) -> None:
        super().__init__(response)
        self.written = written


def _of(kind: str, blocks: Sequence[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def _usage(response: Json) -> Usage:
    usage = response.get("usage") or {}
    cached, stored = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    total = sum(count or 0 for count in (usage.get("input_tokens"), cached, stored))
    return usage_of(total, usage.get("output_tokens"), cached, stored)


def _blocks(message: Message) -> list[Json]:
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": each.media_type, "data": each.base64}}
        for each in message.images
    ]
    if message.role == "tool":
        content = _blocks(replace(message, role="user")) if images else message.content
        result = {"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": content}
        return [{**result, "is_error": True} if message.is_error else result]
    blocks = message.raw.get(_FORMAT) or [
        {"type": "text", "text": message.content},
        *images,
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


def _turns(messages: Sequence[Message], marks: Sequence[Json | None]) -> list[Json]:
    """The results of one reply's calls share a turn."""
    turns: list[Json] = []
    for before, message, marker in zip([None, *messages], messages, marks, strict=False):
        blocks = with_marker(_blocks(message), marker)
        if before and before.role == message.role == "tool":
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": "assistant" if message.role == "assistant" else "user", "content": blocks})
    return turns


def _id(call_id: str) -> str:
    """A call's id without the characters that this API rejects, which another provider's ids may hold."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _extend(block: Json, delta: Json) -> None:
    for key, value in delta.items():
        if key == "citation":
            block["citations"] = [*(block.get("citations") or ()), value]
        elif key != "type":
            block[key] = (block.get(key) or "") + value if isinstance(value, str) else value


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """How a block starts, and the deltas that complete it."""
    if "input" in block:
        return {**block, "input": {}}, [
            {"type": "input_json_delta", "partial_json": as_arguments(block["input"])}
        ]
    growing = [key for key in ("text", "thinking", "signature") if isinstance(block.get(key), str)]
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in growing]
    return {**block, **dict.fromkeys(growing, "")}, deltas


class Messages(ClientDialect):
    name = "anthropic"
    path = "/v1/messages"
    conversation = "messages"
    prefix = ("tools", "system")
    settings: ClassVar[dict[str, str]] = {"temperature": "temperature", "max_output_tokens": "max_tokens"}
    effort_field = "output_config.effort"
    groups = ("output_config", "tool_choice")
    lacks = ("temperature", "seed")

    def refuses(self, option: str, headers: Mapping[str, str]) -> bool:
        return option in self.lacks and headers.get("anthropic-version", "") >= "2026-10-21"

    def body(self, request: Request, profile: Profile) -> Json:
        messages, marks = request.messages, markers(request, profile.cache_marker)
        opening = len(list(takewhile(lambda message: message.role == "system", messages)))
        system = [block for turn in _turns(messages[:opening], marks) for block in turn["content"]]
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        return {
            "max_tokens": request.max_output_tokens or profile.max_output_tokens,
            "tools": tools or None,
            "system": system or None,
            "messages": _turns(messages[opening:], marks[opening:]),
        }

    def send(self, client: Any, model: str, body: Json) -> Any:
        return client.messages.with_streaming_response.create(
            model=model, max_tokens=body["max_tokens"], messages=[], stream=True, extra_body=body
        )

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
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
                case "message_stop" if response and not response.get("stop_reason"):  # From a loose server.
                    response["stop_reason"] = (
                        "tool_use" if _of("tool_use", [*blocks.values()]) else "end_turn"
                    )
        if not response.get("stop_reason"):
            raise StreamCut("no stop_reason")
        written: Json = {}
        for block in blocks.values():
            if text := block.pop("partial_json", ""):
                block["input"], written[block.get("id", "")] = parsed(text), text
        return _Gathered({**response, "content": list(blocks.values()), "usage": usage}, written)

    def read(self, response: Json, request: Request) -> Reply:
        if (reason := response.get("stop_reason")) in _UNFINISHED:
            raise StreamCut(f"the server gave up, with the reason {reason}")
        blocks: list[Json] = response["content"]
        stop = _STOPS.get(reason or "", "")
        if stop and blocks and blocks[-1]["type"] == "thinking" and not blocks[-1].get("signature"):
            blocks.pop()  # Cut off before it was signed, so it could never be sent back.
        written = response.written if isinstance(response, _Gathered) else {}
        calls = []
        for block in _of("tool_use", blocks):
            arguments = written.get(block["id"]) or codec.encode(block.setdefault("input", {})).decode()
            calls.append(ToolCall(block["name"], arguments, block["id"]))
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        if stop == "refusal":
            text = text or (response.get("stop_details") or {}).get("explanation") or ""
        message = Message("assistant", text, tuple(calls))
        return Reply(
            with_raw(message, _FORMAT, blocks, _blocks(message)),
            _usage(response),
            stop,
            {"response_id": response.get("id")},
        )

    def for_provider(self, items: list[Json]) -> list[Json]:
        """The API takes no user's turn straight after a system message, so a note goes before that."""
        ordered: list[Json] = []
        for item in items:
            place = len(ordered)
            while item.get("role") == "user" and place and ordered[place - 1].get("role") == "system":
                place -= 1
            ordered.insert(place, item)
        return ordered

    def read_item(self, item: Json) -> list[Message]:
        content = item["content"]
        blocks: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if item["role"] == "assistant":
            calls = (
                ToolCall(b["name"], as_arguments(b.get("input")), b["id"]) for b in _of("tool_use", blocks)
            )
            return [Message("assistant", "".join(map(text_of, _of("text", blocks))), tuple(calls))]
        results = [
            Message(
                "tool",
                text_of(block.get("content")),
                tool_call_id=block["tool_use_id"],
                is_error=bool(block.get("is_error")),
                images=images_in(block.get("content")),
            )
            for block in _of("tool_result", blocks)
        ]
        rest = [block for block in blocks if block["type"] != "tool_result"]
        role: Any = "system" if item["role"] == "system" else "user"
        return [*results, Message(role, text_of(rest), images=images_in(rest))] if rest else results

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        return _turns(messages, [None] * len(messages))

    def said(self, response: Json) -> list[Json]:
        blocks = _blocks(Message("assistant", raw={"anthropic": response["content"]}))
        return [{"role": "assistant", "content": blocks}]

    def message(self, response: Json) -> Message:
        return self.read_item({"role": "assistant", "content": response["content"]})[0]

    def reply(self, response: Json) -> Reply:
        return Reply(
            self.message(response), _usage(response), _STOPS.get(response.get("stop_reason") or "", "")
        )

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        ordinary = "tool_use" if reply.message.tool_calls else "end_turn"
        return {
            "id": f"msg_{id}",
            "type": "message",
            "role": "assistant",
            "model": str(parameters.get("model")),
            "content": _blocks(replace(reply.message, raw={})),
            "stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(reply.stop, ordinary),
            "stop_sequence": None,
            "usage": {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens},
        }

    def set_arguments(self, response: Json, number: int, arguments: Json) -> None:
        _of("tool_use", response["content"])[number]["input"] = arguments

    def read_setting(self, name: str, value: Any) -> Json | None:
        match name, value:
            case "stop_sequences", list():
                return {"stop": value}
            case "tool_choice.type", str() if value in _CHOICES:
                return {"tool_choice": _CHOICES[value]}
            case "tool_choice.name", str():
                return {"tool": value}
            case "tool_choice.disable_parallel_tool_use", bool():
                return {"one_call": True} if value else {}
            case "output_config.format" | "output_format", {"schema": dict(schema)}:
                return {"schema": schema}
            case "tool_choice.type", "tool":
                return {}
        return None

    def write_settings(self, wanted: Json) -> Json:
        import anthropic

        fields: Json = {}
        choice: Json = {}
        if all(text.strip() for text in wanted.get("stop", ())):  # The API refuses blank ones.
            fields["stop_sequences"] = wanted.pop("stop", None)
        if wanted.pop("one_call", False):
            choice = {"type": "auto", "disable_parallel_tool_use": True}
        if "tool_choice" in wanted:
            choice["type"] = {name: own for own, name in _CHOICES.items()}[wanted.pop("tool_choice")]
        if "tool" in wanted:
            choice |= {"type": "tool", "name": wanted.pop("tool")}
        if "schema" in wanted:
            with suppress(ValueError):  # A schema that the API cannot enforce stays in `wanted`.
                schema = anthropic.transform_schema(wanted["schema"])
                fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
                del wanted["schema"]
        return {**fields, "tool_choice": choice or None}

    def events(self, response: Json, parameters: Json) -> Iterator[Json]:
        ending = {key: value for key, value in response.items() if key.startswith("stop_")}
        yield {"type": "message_start", "message": {**response, **dict.fromkeys(ending), "content": []}}
        for index, block in enumerate(response["content"]):
            start, deltas = _streamed(block)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": ending,
            "usage": response.get("usage") or {"output_tokens": 0},
        }
        yield {"type": "message_stop"}

    def is_ending(self, event: Json) -> bool:
        return event.get("type") in ("message_delta", "message_stop")

    def ping(self, headers: Mapping[str, str]) -> bytes:
        return framed({"type": "ping"})

    def stream_error(self, status: int, error: Json) -> bytes:
        return framed({"type": "error", "error": {"type": "api_error", **error}})
