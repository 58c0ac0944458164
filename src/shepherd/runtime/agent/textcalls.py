"""Tool calls that a server left in a reply's text, because it has no parser for that model's way of writing them."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, ToolSpec

_START = re.compile(
    r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>"
    # The rest are only recognised, so that the cause can be named.
    r"|<[|\uff5c]tool.calls?(?:.section)?(?:.begin)?[|\uff5c]?>|<invoke name=|\bto=functions\."
)
_QUOTED = r"(?ms:^[ \t]*(?P<fence>`{3,})[^`\n]*\n.*?^[ \t]*(?P=fence))|`[^`\n]+`|(?s:<think>.*?</think>)"
_QUOTED_OR_START = re.compile(rf"{_QUOTED}|(?P<start>{_START.pattern})")
_WRAPPER = re.compile(r"\s*(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*")
_CLOSING = re.compile(r"\s*</tool_call>")
_FUNCTION = re.compile(r"\s*<function=([\w.-]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)\[ARGS\]")
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.


class TextCalls(NamedTuple):
    calls: list[ToolCall]
    """Empty if the reply holds a call that cannot be read."""
    end: int
    """Where the calls end. What follows was written without their results."""


def find(text: str, tools: Sequence[ToolSpec]) -> TextCalls | None:
    """The first calls in a reply, or None if it has none. One that is quoted in backticks is no call."""
    specs = {tool.name: tool for tool in tools}
    position = next((each.start() for each in _QUOTED_OR_START.finditer(text) if each["start"]), None)
    if position is None:
        return _whole_reply(text, specs)
    calls: list[ToolCall] = []
    with suppress(ValueError, RecursionError):
        while _WRAPPER.match(text, position) or _FUNCTION.match(text, position):
            more, position = _read(text, position, specs)
            calls += more
    return TextCalls(calls, position if calls else len(text))


def _whole_reply(text: str, specs: Mapping[str, ToolSpec]) -> TextCalls | None:
    """A reply that is nothing but the JSON of a call, as Llama's are."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        data = _JSON.decode(fenced[1] if fenced else text)
        call = _call(data)
    except (ValueError, RecursionError):
        return None
    return TextCalls([call], len(text)) if call.name in specs and len(data) > 1 else None


def _read(text: str, position: int, specs: Mapping[str, ToolSpec]) -> tuple[list[ToolCall], int]:
    """The calls of the markup at this position, and where it ends. Raises ValueError."""
    if wrapper := _WRAPPER.match(text, position):
        position = wrapper.end()
    if function := _FUNCTION.match(text, position):
        data, position = _function(function[1], function[2], specs), function.end()
    elif named := _NAMED.match(text, position):
        arguments, position = _JSON.raw_decode(text, named.end())
        data = {"name": named[1], "arguments": arguments}
    else:
        data, position = _value(text, position)
    if closing := _CLOSING.match(text, position):
        position = closing.end()
    return [_call(each) for each in (data if isinstance(data, list) else [data])], position


def _value(text: str, position: int) -> tuple[Any, int]:
    """JSON, or a Python literal, which is how some chat templates show a model its tools."""
    with suppress(ValueError):
        return _JSON.raw_decode(text, position)
    closing = _CLOSING.search(text, position)
    end = closing.start() if closing else len(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            return json.loads(json.dumps(ast.literal_eval(text[position:end]))), end
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(error) from None


def _function(name: str, body: str, specs: Mapping[str, ToolSpec]) -> Any:
    """A `<function=NAME>` holds JSON, or `<parameter=KEY>` elements whose types only the schema tells."""
    if body.lstrip().startswith("{"):
        return {"name": name, "arguments": _JSON.decode(body)}
    schemas = specs[name].parameters.get("properties", {}) if name in specs else {}
    arguments = dict(_PARAMETER.findall(body))
    for key, text in arguments.items():
        if schemas.get(key, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[key] = _JSON.decode({"True": "true", "False": "false"}.get(text, text))
    return {"name": name, "arguments": arguments}


def _call(data: Any) -> ToolCall:
    if not isinstance(data, dict) or not isinstance(data.get("name"), str):
        raise ValueError("a call has no name")
    arguments = data.get("arguments", data.get("parameters", {}))
    return ToolCall(
        data["name"], arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
    )


def results(messages: Sequence[Message]) -> Message:
    """The results as a user's message. The server knows of no calls, so it would refuse a tool's message."""
    text = "\n".join(f"<tool_response>\n{message.content}\n</tool_response>" for message in messages)
    return Message("user", text, images=tuple(image for message in messages for image in message.images))
