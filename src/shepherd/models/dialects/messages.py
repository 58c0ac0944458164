"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.anthropic_messages import STOPS, AnthropicMessages, read_usage, to_blocks
from shepherd.models.dialects.base import Dialect, as_arguments, framed, text_of
from shepherd.models.protocol import Reply
from shepherd.models.wire import Json, parsed
from shepherd.trace.messages import Message, ToolCall

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _of(kind: str, blocks: Sequence[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """How a block starts, and the deltas that complete it."""
    if "input" in block:
        return {**block, "input": {}}, [
            {"type": "input_json_delta", "partial_json": as_arguments(block["input"])}
        ]
    growing = [key for key in ("text", "thinking", "signature") if isinstance(block.get(key), str)]
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in growing]
    return {**block, **dict.fromkeys(growing, "")}, deltas


class Messages(Dialect):
    api = AnthropicMessages
    path = "/v1/messages"
    conversation = "messages"
    prefix = ("tools", "system")
    settings: ClassVar[dict[str, str]] = {"temperature": "temperature", "max_output_tokens": "max_tokens"}
    groups = ("output_config", "tool_choice")
    lacks = ("temperature", "seed")

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        response = await super().gather(events, on_text)
        for block in response["content"]:
            if written := block.pop("partial_json", ""):
                block["input"] = parsed(written)
        return response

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
            Message("tool", text_of(b.get("content")), (), b["tool_use_id"], bool(b.get("is_error")))
            for b in _of("tool_result", blocks)
        ]
        rest = [block for block in blocks if block["type"] != "tool_result"]
        role: Any = "system" if item["role"] == "system" else "user"
        return [*results, Message(role, text_of(rest))] if rest else results

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        turns: list[Json] = []
        for before, message in zip([None, *messages], messages, strict=False):
            if before and before.role == message.role == "tool":
                turns[-1]["content"] += to_blocks(message)
            else:
                role = "assistant" if message.role == "assistant" else "user"
                turns.append({"role": role, "content": to_blocks(message)})
        return turns

    def said(self, response: Json) -> list[Json]:
        blocks = to_blocks(Message("assistant", raw={"anthropic": response["content"]}))
        return [{"role": "assistant", "content": blocks}]

    def message(self, response: Json) -> Message:
        return self.read_item({"role": "assistant", "content": response["content"]})[0]

    def reply(self, response: Json) -> Reply:
        return Reply(self.message(response), read_usage(response), STOPS.get(response["stop_reason"], ""))

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        ordinary = "tool_use" if reply.message.tool_calls else "end_turn"
        return {
            "id": f"msg_{id}",
            "type": "message",
            "role": "assistant",
            "model": str(parameters.get("model")),
            "content": to_blocks(replace(reply.message, raw={})),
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
