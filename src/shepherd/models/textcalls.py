"""Tool calls that a server left in a reply's text, because it has no parser for that model's way of writing them."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shepherd.models.protocol import Model, Reply, Request
from shepherd.models.scripted import as_reply
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall, ToolSpec

_START = re.compile(
    r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>"
    # The rest are only recognised, so that the cause can be named.
    r"|<[|\uff5c]tool.calls?(?:.section)?(?:.begin)?[|\uff5c]?>|<invoke name=|\bto=functions\."
)
_OBJECT = r"""\{\s*["'](?:name|type|function)["']\s*:"""
_BARE = re.compile(rf"\s*(?:```(?:json)?\s*)?(?={_OBJECT})")
"""The start of what may be a call without markup, perhaps in a fence."""
_QUOTED = r"(?ms:^[ \t]*(?P<fence>`{3,})[^`\n]*\n.*?^[ \t]*(?P=fence))|`[^`\n]+`|(?s:<think>.*?</think>)"
_PLACES = re.compile(rf"(?P<bare>(?m:^)(?![\r\n]){_BARE.pattern})|{_QUOTED}|(?P<marked>{_START.pattern})")
_TOKEN = re.compile(r"""(?s)\'\'\'.*?\'\'\'|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][{}]""")
_WRAPPER = re.compile(r"\s*(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|```(?!\w))")
_FUNCTION = re.compile(r"\s*<function=([\w.-]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)\[ARGS\]")
_HEAD = re.compile(
    r"""(?s).{0,80}?["']name["']\s*:\s*["']([\w.-]+)["']\s*,\s*["'](?:arguments|parameters)["']"""
)
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.


class TextCalls(NamedTuple):
    calls: list[ToolCall]
    """Empty if the reply holds a call that cannot be read."""
    end: int
    """Where the calls end. What follows was written without their results."""


def find(text: str, tools: Sequence[ToolSpec]) -> TextCalls | None:
    """The first calls in a reply, or None if it has none.

    Markup that is quoted in backticks is no call. An object without markup is one if it starts a line, names one of
    the tools and has arguments.
    """
    specs = {tool.name: tool for tool in tools}
    for place in _PLACES.finditer(text):
        if place["marked"] or _names_tool(text, place.start(), specs):
            return _calls_from(text, place.start(), specs)
    return None


def _names_tool(text: str, position: int, specs: Mapping[str, ToolSpec]) -> bool:
    """Whether a call without markup starts here, be it well formed or not."""
    bare = _BARE.match(text, position)
    head = bare and _HEAD.match(text, bare.end())
    return bool(head and head[1] in specs)


def _calls_from(text: str, position: int, specs: Mapping[str, ToolSpec]) -> TextCalls:
    calls: list[ToolCall] = []
    with suppress(ValueError, RecursionError):
        while (
            _WRAPPER.match(text, position)
            or _FUNCTION.match(text, position)
            or _names_tool(text, position, specs)
        ):
            more, position = _read(text, position, specs)
            calls += more
    return TextCalls(calls, position if calls else len(text))


def _read(text: str, position: int, specs: Mapping[str, ToolSpec]) -> tuple[list[ToolCall], int]:
    """The calls of the markup at this position, and where it ends. Raises ValueError."""
    if wrapper := _WRAPPER.match(text, position) or _BARE.match(text, position):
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
    end = _literal_end(text, position)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            return json.loads(json.dumps(ast.literal_eval(text[position:end]))), end
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(error) from None


def _literal_end(text: str, position: int) -> int:
    """Where the brackets that open at this position close."""
    depth, string_end = 0, None
    for token in _TOKEN.finditer(text, position):
        is_string = token[0] not in "[]{}"
        if is_string and string_end and not text[string_end : token.start()].strip():
            raise ValueError("a quote is not escaped")  # Python would join the two strings.
        string_end = token.end() if is_string else None
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0:
            return token.end()
    raise ValueError("a bracket is not closed")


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
    if isinstance(data, dict) and isinstance(data.get("function"), dict):
        data = data["function"]
    if not isinstance(data, dict) or not isinstance(data.get("name"), str):
        raise ValueError("a call has no name")
    arguments = data.get("arguments", data.get("parameters", {}))
    return ToolCall(
        data["name"], arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
    )


def results(messages: Sequence[Message], reminder: str) -> Message:
    """The results as a user's message. The server knows of no calls, so it would refuse a tool's message."""
    parts = [f"<tool_response>\n{message.content}\n</tool_response>" for message in messages]
    images = tuple(image for message in messages for image in message.images)
    return Message("user", "\n".join(filter(None, [*parts, reminder])), images=images)


@dataclass(frozen=True)
class Trimming:
    """A model whose replies end with the calls in their text.

    What a model writes after such a call is its own guess at the result. That is kept in the reply's `info`, and out
    of the conversation, where the model would take it for true.
    """

    model: Model

    async def complete(self, request: Request) -> Reply:
        reply = as_reply(await self.model.complete(request), request.turn)
        text = reply.message.content
        found = None if reply.message.tool_calls else find(text, request.tools)
        if not found or not text[found.end :].strip() or reply.stop == "refusal":
            return reply
        if (
            "completion_token_ids" in reply.info
        ):  # The model goes on from its tokens, which the text has to match.
            return reply
        info = {**reply.info, "trimmed": text[found.end :]}
        return replace(reply, message=Message("assistant", text[: found.end]), stop="", info=info)
