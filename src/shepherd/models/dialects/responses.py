"""OpenAI's Responses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.dialects.base import FIELD, Dialect, as_arguments, text_of
from shepherd.models.dialects.tools import OfferedTool, free_text, qualified, read_tools
from shepherd.models.openai_responses import OpenAIResponses, read_usage, to_items
from shepherd.models.protocol import Reply
from shepherd.models.wire import Json, parsed
from shepherd.trace.messages import Message, ToolCall

_ROLES: dict[str, Any] = {"developer": "system", "system": "system", "assistant": "assistant"}
_ARGUMENTS = ("input", "action", "operation")
"""The fields that hold the arguments of a call that is not a function call."""
_SETTING_ITEMS = ("additional_tools", "configuration_update")
"""Items that set the model up, and say nothing."""
_ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc", "tool_search_call": "tsc"}


def _is_call(item: Json) -> bool:
    """Whether the item calls a tool that the client runs. Calls that the provider runs have no `call_id`."""
    return (
        item.get("call_id") is not None
        and item.get("execution") != "server"
        and str(item.get("type")).endswith("_call")
    )


def _result(message: Message, kind: str) -> Json:
    if kind == "tool_search_call":
        about = {"call_id": message.tool_call_id, "execution": "client", "status": "completed"}
        return {"type": "tool_search_output", **about, "tools": []}
    item: Json = {"type": f"{kind}_output", "call_id": message.tool_call_id, "output": message.content}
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


class Responses(Dialect):
    api = OpenAIResponses
    path = "/responses"
    conversation = "input"
    prefix = ("prompt_cache_key", "tools", "instructions")
    settings: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "max_output_tokens": "max_output_tokens",
    }

    def offered(self, items: Iterable[Json]) -> Iterator[OfferedTool]:
        for item in items:
            if item.get(FIELD) == "tools":
                yield from read_tools(item["content"])
            elif item.get("type") in ("additional_tools", "tool_search_output"):
                yield from read_tools(item["tools"])

    def read_item(self, item: Json) -> list[Message]:
        kind = item.get("type") or "message"
        if kind == "message":
            return [Message(_ROLES.get(item["role"], "user"), text_of(item["content"]))]
        if kind == "agent_message":  # From another agent of a team.
            return [Message("user", text_of(item["content"]))]
        if kind in _SETTING_ITEMS:
            return []
        if kind == "tool_search_output":
            found = ", ".join(tool.name for tool in read_tools(item["tools"])) or "none"
            return [Message("tool", f"Tools found: {found}", tool_call_id=item.get("call_id") or "")]
        if kind.endswith("_output"):
            return [Message("tool", text_of(item.get("output")), tool_call_id=item.get("call_id") or "")]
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

    def reply(self, response: Json) -> Reply:
        if response.get("status") == "failed":
            raise ValueError("the response failed")
        reason = (response.get("incomplete_details") or {}).get("reason")
        stop = "length" if reason else ""
        if reason == "content_filter":
            stop = "refusal"
        return Reply(self.message(response), read_usage(response), stop)

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        offered = {tool.name: tool for tool in self.offered(items)}
        output = [
            _as_offered(item, offered[item["name"]]) if item.get("name") in offered else item
            for item in to_items(replace(reply.message, raw={}))
        ]
        for number, item in enumerate(output):
            item.update(id=f"{_ID_PREFIXES[item['type']]}_{id}{number}", status="completed")
            if item["type"] == "message":
                item["content"] = [{"type": "output_text", "text": item["content"], "annotations": []}]
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop)
        usage = reply.usage
        return {
            "id": f"resp_{id}",
            "object": "response",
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
