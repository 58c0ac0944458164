"""Chat Completions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.chat_fragments import CallFragments
from shepherd.models.dialects.base import Dialect, as_arguments, framed, text_of
from shepherd.models.dialects.tools import free_text
from shepherd.models.openai_chat import OpenAIChat, read_usage, to_wire
from shepherd.models.protocol import Reply
from shepherd.models.wire import Json
from shepherd.trace.messages import Message, ToolCall

_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "assistant", "tool")
}
_MOST_STOPS = 4
_STOPS = {"length": "length", "content_filter": "refusal"}


def _call(call: Json) -> ToolCall:
    if custom := call.get("custom"):
        return ToolCall(custom["name"], as_arguments({"input": custom.get("input")}), call.get("id") or "")
    function = call["function"]
    return ToolCall(function["name"], as_arguments(function.get("arguments")), call.get("id") or "")


def _wants_usage(parameters: Json) -> bool:
    return bool((parameters.get("stream_options") or {}).get("include_usage"))


class Chat(Dialect):
    api = OpenAIChat
    path = "/chat/completions"
    conversation = "messages"
    prefix = ("prompt_cache_key", "tools")
    settings: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "seed": "seed",
        "max_output_tokens": "max_completion_tokens",
    }

    def metered(self, parameters: Json) -> Json:
        if not parameters.get("stream") or _wants_usage(parameters):
            return parameters
        return {
            **parameters,
            "stream_options": {**(parameters.get("stream_options") or {}), "include_usage": True},
        }

    def read_item(self, item: Json) -> list[Message]:
        calls = tuple(map(_call, item.get("tool_calls") or ()))
        text = text_of(item.get("content") or item.get("refusal"))
        return [Message(_ROLES.get(item["role"], "user"), text, calls, item.get("tool_call_id") or "")]

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        return [to_wire(message) for message in messages]

    def said(self, response: Json) -> list[Json]:
        message = response["choices"][0]["message"]
        return [
            {"role": "assistant", **{key: value for key, value in message.items() if value not in (None, [])}}
        ]

    def hides_calls(self, response: Json) -> bool:
        messages = [choice["message"] for choice in response["choices"]]
        return any(each.get("function_call") for each in messages) or any(
            each.get("tool_calls") for each in messages[1:]
        )

    def reply(self, response: Json) -> Reply:
        stop = _STOPS.get(response["choices"][0].get("finish_reason"), "")
        return Reply(self.message(response), read_usage(response), stop)

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        reason = {stop: name for name, stop in _STOPS.items()}.get(reply.stop)
        usage, model = reply.usage, str(parameters.get("model"))
        message: Json = {"content": None, **to_wire(replace(reply.message, raw={}))}
        custom = {tool.name for tool in self.offered(items) if tool.kind == "custom"}
        for call in message.get("tool_calls", ()):
            if (name := call["function"]["name"]) in custom:
                text = free_text(call.pop("function")["arguments"])
                call.update(type="custom", custom={"name": name, "input": text})
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": reason or ("tool_calls" if reply.message.tool_calls else "stop"),
        }
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
        }
        about = {"id": f"chatcmpl-{id}", "object": "chat.completion", "created": 0, "model": model}
        return {**about, "choices": [choice], "usage": counts}

    def set_arguments(self, response: Json, number: int, arguments: Json) -> None:
        call = response["choices"][0]["message"]["tool_calls"][number]
        if "custom" in call:
            call["custom"]["input"] = arguments.get("input", "")
        else:
            call["function"]["arguments"] = as_arguments(arguments)

    def read_setting(self, name: str, value: Any) -> Json | None:
        match name, value:
            case "stop", str():
                return {"stop": [value]}
            case ("stop", list()) | ("tool_choice", "auto" | "none" | "required"):
                return {name: value}
            case "tool_choice", {"function": {"name": str(tool)}} | {"custom": {"name": str(tool)}}:
                return {"tool": tool}
            case "parallel_tool_calls", False:
                return {"one_call": True}
            case "response_format", {"type": "json_object"}:
                return {"json": True}
            case "response_format", {"json_schema": {"schema": dict(schema)}}:
                return {"schema": schema}
            case ("parallel_tool_calls", True) | ("response_format", {"type": "text"}) | ("n", 1):
                return {}
        return None

    def write_settings(self, wanted: Json) -> Json:
        fields: Json = {"tool_choice": wanted.pop("tool_choice", None)}
        if len(wanted.get("stop", ())) <= _MOST_STOPS:
            fields["stop"] = wanted.pop("stop", None)
        if "tool" in wanted:
            fields["tool_choice"] = {"type": "function", "function": {"name": wanted.pop("tool")}}
        if wanted.pop("one_call", False):
            fields["parallel_tool_calls"] = False
        if wanted.pop("json", False):
            fields["response_format"] = {"type": "json_object"}
        if "schema" in wanted:
            named = {"name": "reply", "schema": wanted.pop("schema")}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        return fields

    def mender(self) -> Callable[[Json], bool]:
        return CallFragments().mend

    def events(self, response: Json, parameters: Json) -> Iterator[Json]:
        chunk = {key: value for key, value in response.items() if key != "usage"}
        chunk["object"] = "chat.completion.chunk"
        for index, choice in enumerate(response["choices"]):
            delta = dict(choice["message"])
            if delta.get("tool_calls"):
                delta["tool_calls"] = [{**call, "index": n} for n, call in enumerate(delta["tool_calls"])]
            for part, reason in ((delta, None), ({}, choice.get("finish_reason"))):
                yield {**chunk, "choices": [{"index": index, "delta": part, "finish_reason": reason}]}
        if _wants_usage(parameters) and response.get("usage"):
            yield {**chunk, "choices": [], "usage": response["usage"]}

    def stream(self, response: Json, parameters: Json) -> bytes:
        return super().stream(response, parameters) + b"data: [DONE]\n\n"

    def is_ending(self, event: Json) -> bool:
        return any(choice.get("finish_reason") for choice in event.get("choices") or ())

    def stream_error(self, status: int, error: Json) -> bytes:
        return framed({"error": error})
