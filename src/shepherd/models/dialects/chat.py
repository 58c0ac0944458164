"""Chat Completions, as served by OpenAI, Gemini, DeepSeek, OpenRouter, vLLM, llama.cpp, Ollama and others."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from shepherd.models.caching import markers
from shepherd.models.dialects.base import ClientDialect, as_arguments, text_of
from shepherd.models.dialects.chat_fragments import CallFragments, extend
from shepherd.models.dialects.images import images_in
from shepherd.models.dialects.tools import free_text
from shepherd.models.protocol import Reply, Request
from shepherd.models.providers import Profile
from shepherd.models.streams import DONE, StreamCut, framed
from shepherd.models.wire import Json, openai_usage, valid_arguments, with_marker, with_raw
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, Usage

_FORMAT = "openai-chat"
_ROLES: dict[str, Any] = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "assistant", "tool")
}
_MOST_STOPS = 4
_STOPS = {"length": "length", "content_filter": "refusal"}
_GAVE_UP = re.compile(r"abort|error|repetition|insufficient|cancel|time_?out|fail|malformed", re.IGNORECASE)
"""The reasons with which a server ends a reply that it could not finish. Servers have many words for a whole one."""
_ABOUT = ("id", "created", "model", "system_fingerprint", "usage")


def check_finish_reason(reason: object) -> None:
    if _GAVE_UP.search(str(reason)):
        raise StreamCut(f"the server gave up, with the reason {reason}")


def _stop(choice: Json) -> str:
    check_finish_reason(reason := str(choice.get("finish_reason")))
    return "length" if reason in ("model_length", "max_tokens") else _STOPS.get(reason, "")


def _usage(response: Json) -> Usage:
    return openai_usage(response, "prompt", "completion")


def _content(message: Message, marker: Json | None) -> str | list[Json]:
    """`marker` is None for a model that takes no cache markers. For another, all text is in parts that can bear one."""
    images = message.images if message.role == "user" else ()
    if message.role == "assistant" or (marker is None and not images):
        return message.content
    parts: list[Json] = [{"type": "text", "text": message.content}] if message.content or not images else []
    parts += [{"type": "image_url", "image_url": {"url": image.data_url}} for image in images]
    return with_marker(parts, marker)


def to_wire(message: Message, marker: Json | None = None) -> Json:
    if _FORMAT in message.raw:
        return dict(message.raw[_FORMAT])
    wire: Json = {"role": message.role}
    if message.content or not message.tool_calls:
        wire["content"] = _content(message, marker)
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


def _turns(messages: Sequence[Message], marks: Sequence[Json | None]) -> list[Json]:
    """A tool's result can hold only text, so its images follow the last result, in a user's message."""
    turns: list[Json] = []
    shown: list[Json] = []
    for message, marker in zip(messages, marks, strict=True):
        if message.role != "tool":
            turns, shown = turns + shown, []
        elif message.images:
            label = f"The images from the call {message.tool_call_id}:"
            shown.append(to_wire(Message("user", label, images=message.images)))
        turns.append(to_wire(message, marker))
    return turns + shown


def _completed(turn: Json, profile: Profile) -> Json:
    """A reply with the fields that the server requires of it, which one from another model lacks."""
    if turn["role"] != "assistant":
        return turn
    turn = {**turn, **{name: turn.get(name) or each for name, each in profile.reply_fields.items()}}
    if (calls := turn.get("tool_calls")) and not profile.call_fields.keys() <= calls[0].keys():
        turn["tool_calls"] = [{**calls[0], **profile.call_fields}, *calls[1:]]
    return turn


def _call(call: Json) -> ToolCall:
    if custom := call.get("custom"):
        return ToolCall(custom["name"], as_arguments({"input": custom.get("input")}), call.get("id") or "")
    function = call["function"]
    return ToolCall(function["name"], as_arguments(function.get("arguments")), call.get("id") or "")


def _wants_usage(parameters: Json) -> bool:
    return bool((parameters.get("stream_options") or {}).get("include_usage"))


class Chat(ClientDialect):
    name = "openai"
    path = "/chat/completions"
    conversation = "messages"
    prefix = ("prompt_cache_key", "tools")
    settings: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "seed": "seed",
        "max_output_tokens": "max_completion_tokens",
    }
    effort_field = "reasoning_effort"

    def body(self, request: Request, profile: Profile) -> Json:
        tools = [{"type": "function", "function": asdict(tool)} for tool in request.tools]
        turns = _turns(request.messages, markers(request, profile.cache_marker))
        return {
            "stream_options": {"include_usage": True},
            "temperature": request.temperature,
            "seed": request.seed,
            "max_completion_tokens": request.max_output_tokens,
            "max_tokens": request.max_output_tokens,
            "prompt_cache_key": request.cache_key or None,
            "tools": tools or None,
            "messages": [_completed(turn, profile) for turn in turns],
        }

    def send(self, client: Any, model: str, body: Json) -> Any:
        return client.chat.completions.with_streaming_response.create(
            model=model, messages=[], stream=True, extra_body=body
        )

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        choices: dict[int, Json] = {}
        response: Json = {}
        fragments, is_done = CallFragments(), False
        async for event in events:
            is_done = is_done or event is DONE
            fragments.mend(event)
            response.update({key: event[key] for key in _ABOUT if event.get(key)})
            for part in event.get("choices") or ():
                delta, index = part.get("delta") or {}, part.get("index") or 0
                choice = choices.setdefault(index, {"index": index, "message": {"role": "assistant"}})
                extend(choice["message"], delta)
                if isinstance(delta.get("content"), str):
                    on_text(delta["content"])
                if part.get("finish_reason"):
                    choice["finish_reason"] = part["finish_reason"]
        if not choices or not (is_done or all("finish_reason" in choice for choice in choices.values())):
            raise StreamCut("no finish_reason")
        for choice in choices.values():
            usual = "tool_calls" if choice["message"].get("tool_calls") else "stop"
            choice.setdefault("finish_reason", usual)  # A loose server ends with [DONE] alone.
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
        return Reply(
            with_raw(message, _FORMAT, raw, to_wire(message)),
            _usage(response),
            "refusal" if raw.get("refusal") else _stop(choice),
            {"response_id": response.get("id")},
        )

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
        role, images = _ROLES.get(item["role"], "user"), images_in(item.get("content"))
        return [Message(role, text, calls, item.get("tool_call_id") or "", images=images)]

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        return _turns(messages, [None] * len(messages))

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
        return Reply(self.message(response), _usage(response), _stop(response["choices"][0]))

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
        return super().stream(response, parameters) + framed(DONE)

    def is_ending(self, event: Json) -> bool:
        return event is DONE or any(choice.get("finish_reason") for choice in event.get("choices") or ())

    def stream_error(self, status: int, error: Json) -> bytes:
        return framed({"error": error})
