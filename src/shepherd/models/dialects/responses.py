"""OpenAI's Responses. Shepherd's own calls leave no state on the server, so that any turn can be forked."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import asdict, replace

from shepherd.models.caching import markers
from shepherd.models.dialects.base import FIELD, PATH, ClientDialect, as_arguments, text_of
from shepherd.models.dialects.images import images_in
from shepherd.models.dialects.tools import OfferedTool, free_text, qualified, read_tools
from shepherd.models.protocol import Reply, Request
from shepherd.models.providers import Profile
from shepherd.models.streams import StreamCut, framed
from shepherd.models.wire import Json, openai_usage, parsed, valid_arguments, with_marker, with_raw
from shepherd.trace.messages import Message, ToolCall, ToolSpec, Usage

_FORMAT = "openai-responses"
_ROLES: dict[str, Any] = {"developer": "system", "system": "system", "assistant": "assistant"}
_ARGUMENTS = ("input", "action", "operation")
"""The fields that hold the arguments of a call that is not a function call."""
_SETTING_ITEMS = ("additional_tools", "configuration_update")
"""Items that set the model up, and say nothing."""
_ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc", "tool_search_call": "tsc"}
_COMPACT = "/responses/compact"
_TRIGGER = "compaction_trigger"
"""The item that asks for a compaction. It has to be the last."""
_SUMMARISE = (
    "Summarise this conversation for a model that will carry on from your summary alone: the task, what has been "
    "done and found, and what is left. Call no tool."
)
_SUMMARY = "A summary of the conversation so far:\n"
"""What begins a compaction that the gateway made from another provider's reply. OpenAI's own are encrypted."""


def _usage(response: Json) -> Usage:
    return openai_usage(response, "input", "output")


def _stop(response: Json) -> str:
    status = response.get("status")
    if status in ("failed", "cancelled"):
        raise StreamCut(response.get("error") or f"the response has the status {status}")
    reason = (response.get("incomplete_details") or {}).get("reason")
    if reason == "content_filter":
        return "refusal"
    return "length" if reason or status == "incomplete" else ""


def _content(message: Message, marker: Json | None = None) -> str | list[Json]:
    """`marker` is None for a model that takes no cache markers. For another, all text is in parts that can bear one."""
    if marker is None and not message.images:
        return message.content
    has_text = message.content or not message.images
    parts: list[Json] = [{"type": "input_text", "text": message.content}] if has_text else []
    parts += [
        {"type": "input_image", "image_url": each.data_url, "detail": "auto"} for each in message.images
    ]
    return with_marker(parts, marker)


def to_items(message: Message, marker: Json | None = None) -> list[Json]:
    if items := message.raw.get(_FORMAT):
        return list(items)
    if message.role != "assistant":
        text = _content(message, marker)
        if message.role == "tool":
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": text}]
        return [{"type": "message", "role": message.role, "content": text}]
    calls: list[Json] = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": valid_arguments(call)}
        for call in message.tool_calls
    ]
    said: Json = {"type": "message", "role": "assistant", "content": message.content}
    return [said, *calls] if message.content or not calls else calls


def _is_call(item: Json) -> bool:
    """Whether the item calls a tool that the client runs. Calls that the provider runs have no `call_id`."""
    return (
        item.get("call_id") is not None
        and item.get("execution") != "server"
        and str(item.get("type")).endswith("_call")
    )


def _own_summary(item: Json) -> str:
    text = item.get("encrypted_content") if item.get("type") == "compaction" else None
    return text if isinstance(text, str) and text.startswith(_SUMMARY) else ""


def _result(message: Message, kind: str) -> Json:
    if kind == "tool_search_call":
        about = {"call_id": message.tool_call_id, "execution": "client", "status": "completed"}
        return {"type": "tool_search_output", **about, "tools": []}
    item: Json = {"type": f"{kind}_output", "call_id": message.tool_call_id, "output": _content(message)}
    if kind == "shell_call":
        outcome = {"type": "exit", "exit_code": int(message.is_error)}
        item["output"] = [{"stdout": message.content, "stderr": "", "outcome": outcome}]
    elif kind == "apply_patch_call":
        item["status"] = "failed" if message.is_error else "completed"
    return item


def _as_offered(call: Json, tool: OfferedTool) -> Json:
    """A function call from a model that knows no other kind, in the form in which the tool was offered."""
    if tool.kind == "tool_search":
        about = {"call_id": call["call_id"], "execution": "client"}
        return {"type": "tool_search_call", **about, "arguments": parsed(call["arguments"])}
    call = {**call, "name": tool.own_name}
    if tool.namespace:
        call["namespace"] = tool.namespace
    if tool.kind == "custom":
        call.update(type="custom_tool_call", input=free_text(call.pop("arguments")))
    return call


def _output(reply: Message, id: str, offered: dict[str, OfferedTool]) -> list[Json]:
    output = [
        _as_offered(item, offered[item["name"]]) if item.get("name") in offered else item
        for item in to_items(replace(reply, raw={}))
    ]
    for number, item in enumerate(output):
        item.update(id=f"{_ID_PREFIXES[item['type']]}_{id}{number}", status="completed")
        if item["type"] == "message":
            item["content"] = [{"type": "output_text", "text": item["content"], "annotations": []}]
    return output


def _compaction(summary: Message, id: str, items: Sequence[Json]) -> list[Json]:
    """The user's messages among the items, and the summary. With no summary there is nothing, so the agent fails."""
    kept = [{"type": "message", **item} for item in items if item.get("role") == "user"]
    compaction = {"type": "compaction", "id": f"cmp_{id}", "encrypted_content": _SUMMARY + summary.content}
    return [*kept, compaction] if summary.content.strip() else []


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    start = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
    yield "output_item.added", {"item": {**item, **start}}  # type: ignore[dict-item]
    about = {"item_id": item.get("id")}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {**about, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**about, "name": item["name"], "arguments": item["arguments"]}
    for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
        place, key = {**about, "content_index": index}, "refusal" if "refusal" in part else "text"
        yield "content_part.added", {**place, "part": {**part, key: ""}}
        yield f"{part['type']}.delta", {**place, "delta": part.get(key), "logprobs": []}
        yield f"{part['type']}.done", {**place, key: part.get(key), "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    yield "output_item.done", {"item": item}


class Responses(ClientDialect):
    name = "openai-responses"
    path = "/responses"
    conversation = "input"
    prefix = ("prompt_cache_key", "tools", "instructions")
    settings: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "max_output_tokens": "max_output_tokens",
    }
    effort_field = "reasoning.effort"
    groups = ("text",)
    lacks = ("seed",)
    needs_conversation = False

    def body(self, request: Request, profile: Profile) -> Json:
        marked = zip(request.messages, markers(request, profile.cache_marker), strict=True)
        # Strict mode would make every optional parameter a required one.
        tools = [{"type": "function", **asdict(tool), "strict": False} for tool in request.tools]
        return {
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "temperature": request.temperature,
            "max_output_tokens": request.max_output_tokens,
            "prompt_cache_key": request.cache_key or None,
            "tools": tools or None,
            "input": [item for message, marker in marked for item in to_items(message, marker)],
        }

    def send(self, client: Any, model: str, body: Json) -> Any:
        return client.responses.with_streaming_response.create(model=model, stream=True, extra_body=body)

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        response: Json | None = None
        done: list[tuple[int, Json]] = []
        async for event in events:
            match event.get("type"):
                case "response.output_text.delta":
                    on_text(event["delta"])
                case "response.output_item.done":
                    done.append((event.get("output_index", len(done)), event["item"]))
                case "response.completed" | "response.incomplete":
                    response = event["response"]
                case "response.failed":
                    raise StreamCut(event["response"].get("error") or "the response failed")
        if response is None:
            raise StreamCut("no final event")
        # Encrypted reasoning is to be taken from each item's own event. An item that was cut off may have none.
        items = [item for _, item in sorted(done, key=lambda pair: pair[0])]
        return {**response, "output": items + (response.get("output") or [])[len(items) :]}

    def read(self, response: Json, request: Request) -> Reply:
        stop = _stop(response)
        items: list[Json] = response["output"]
        while items and items[-1]["type"] == "reasoning":
            items.pop()  # The API rejects reasoning that is sent back without the item that it led to.
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        calls = []
        for item in items:
            if item["type"] == "function_call":
                call = ToolCall(item["name"], item.get("arguments") or "{}", item["call_id"])
                calls.append(call)
                item["arguments"] = valid_arguments(call)
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        message = Message("assistant", text, tuple(calls))
        usage = _usage(response)
        if any(part["type"] == "refusal" for part in parts):
            stop = "refusal"
        elif not stop and usage.output_tokens == request.max_output_tokens:
            stop = "length"  # llama.cpp calls a reply completed even when it ran into the limit.
        return Reply(
            with_raw(message, _FORMAT, items, to_items(message)),
            usage,
            stop,
            {"response_id": response.get("id")},
        )

    def route(self, path: str) -> Json | None:
        return {PATH: path} if path == _COMPACT else super().route(path)

    def split(self, body: Json) -> tuple[list[Json], Json]:
        """A request to the endpoint for compaction becomes one that ends in the trigger."""
        items, parameters = super().split(body)
        return [*items, {"type": _TRIGGER}] if PATH in parameters else items, parameters

    def join(self, items: Sequence[Json], parameters: Json) -> Json:
        triggers = [item for item in items if item.get("type") == _TRIGGER and PATH not in parameters]
        return super().join([item for item in items if item.get("type") != _TRIGGER] + triggers, parameters)

    def for_provider(self, items: list[Json]) -> list[Json]:
        return [{"role": "user", "content": text} if (text := _own_summary(item)) else item for item in items]

    def tools(self, items: Sequence[Json]) -> tuple[ToolSpec, ...]:
        return () if items[-1].get("type") == _TRIGGER else super().tools(items)

    def offered(self, items: Iterable[Json]) -> Iterator[OfferedTool]:
        for item in items:
            if item.get(FIELD) == "tools":
                yield from read_tools(item["content"])
            elif item.get("type") in ("additional_tools", "tool_search_output"):
                yield from read_tools(item["tools"])

    def read_item(self, item: Json) -> list[Message]:
        kind = item.get("type") or "message"
        if kind == "message":
            role, content = _ROLES.get(item["role"], "user"), item["content"]
            return [Message(role, text_of(content), images=images_in(content))]
        if kind == "agent_message":  # From another agent of a team.
            return [Message("user", text_of(item["content"]))]
        if kind == _TRIGGER:
            return [Message("user", _SUMMARISE)]
        if kind == "compaction":
            return [Message("user", _own_summary(item) or text_of(item))]
        if kind in _SETTING_ITEMS:
            return []
        if kind == "tool_search_output":
            found = ", ".join(tool.name for tool in read_tools(item["tools"])) or "none"
            return [Message("tool", f"Tools found: {found}", tool_call_id=item.get("call_id") or "")]
        if kind.endswith("_output"):
            output, id = item.get("output"), item.get("call_id") or ""
            return [Message("tool", text_of(output), tool_call_id=id, images=images_in(output))]
        if not _is_call(item):
            return [Message("assistant")]
        given = item.get("arguments") or {key: item[key] for key in _ARGUMENTS if key in item}
        name = qualified(item.get("namespace"), item.get("name") or kind.removesuffix("_call"))
        call = ToolCall(name, as_arguments(given), item["call_id"])
        return [Message("assistant", tool_calls=(call,))]

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        kinds = {item["call_id"]: item["type"] for item in earlier if _is_call(item)}
        return [
            item
            for each in messages
            for item in (
                [_result(each, kinds.get(each.tool_call_id, "function_call"))]
                if each.role == "tool"
                else to_items(each)
            )
        ]

    def said(self, response: Json) -> list[Json]:
        return list(response["output"])

    def message(self, response: Json) -> Message:
        """Of a compaction, just the summary: its other items repeat the conversation."""
        summaries = [item for item in response["output"] if item.get("type") == "compaction"]
        if summaries and response.get("object") == "response.compaction":
            return Message("assistant", self.read_item(summaries[-1])[0].content)
        message = super().message(response)
        return replace(message, content=message.content or text_of(summaries))

    def reply(self, response: Json) -> Reply:
        stop = _stop(response)
        return Reply(self.message(response), _usage(response), stop)

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        if items[-1].get("type") == _TRIGGER:
            output = _compaction(reply.message, id, items if PATH in parameters else ())
        else:
            output = _output(reply.message, id, {tool.name: tool for tool in self.offered(items)})
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop)
        usage = reply.usage
        return {
            "id": f"resp_{id}",
            "object": "response.compaction" if PATH in parameters else "response",
            "created_at": 0,
            "model": str(parameters.get("model")),
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total_tokens,
            },
        }

    def set_arguments(self, response: Json, number: int, arguments: Json) -> None:
        call = list(filter(_is_call, response["output"]))[number]
        if isinstance(call.get("arguments"), dict):
            call["arguments"] = arguments
        elif "arguments" in call:
            call["arguments"] = as_arguments(arguments)
        else:
            call.update({key: arguments[key] for key in _ARGUMENTS if key in arguments})

    def read_setting(self, name: str, value: Any) -> Json | None:
        match name, value:
            case "tool_choice", "auto" | "none" | "required":
                return {name: value}
            case "tool_choice", {"type": "function" | "custom", "name": str(tool)}:
                return {"tool": qualified(value.get("namespace"), tool)}
            case "parallel_tool_calls", False:
                return {"one_call": True}
            case "text.format", {"type": "json_object"}:
                return {"json": True}
            case "text.format", {"schema": dict(schema)}:
                return {"schema": schema}
            case ("parallel_tool_calls", True) | ("text.format", {"type": "text"}):
                return {}
        return None

    def write_settings(self, wanted: Json) -> Json:
        fields: Json = {"tool_choice": wanted.pop("tool_choice", None)}
        if "tool" in wanted:
            fields["tool_choice"] = {"type": "function", "name": wanted.pop("tool")}
        if wanted.pop("one_call", False):
            fields["parallel_tool_calls"] = False
        if wanted.pop("json", False):
            fields["text"] = {"format": {"type": "json_object"}}
        if "schema" in wanted:
            named = {"name": "reply", "schema": wanted.pop("schema"), "strict": False}
            fields["text"] = {"format": {"type": "json_schema", **named}}
        return fields

    def events(self, response: Json, parameters: Json) -> Iterator[Json]:
        begun: Json = {"response": {**response, "status": "in_progress", "output": [], "usage": None}}
        steps: list[tuple[str, Json]] = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(response["output"]):
            steps += [(kind, {"output_index": index, **fields}) for kind, fields in _item_events(item)]
        steps.append((response.get("status") or "completed", {"response": response}))
        for number, (kind, fields) in enumerate(steps):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}

    def is_ending(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def ping(self, headers: Mapping[str, str]) -> bytes:
        """Codex waits for an event, and not for bytes. OpenAI's SDKs allow none before the response's first."""
        is_codex = any(name.lower().startswith("x-codex-") for name in headers)
        return framed({"type": "keepalive"}) if is_codex else super().ping(headers)

    def stream_error(self, status: int, error: Json) -> bytes:
        """The SDKs raise at the first of these events, and Codex reads the second."""
        error = {**error, "code": str(error.get("code") or "server_error")}
        events: list[Json] = [
            {"type": "error", "code": error["code"], "message": error["message"], "error": error},
            {
                "type": "response.failed",
                "response": {"object": "response", "status": "failed", "error": error},
            },
        ]
        return b"".join(map(framed, events))
