"""Keeping the result of an MCP tool to a size that clients show to their model whole."""

from __future__ import annotations

import codecs
import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from shepherd.models.wire import Json
from shepherd.presentation.text import shortened

PAGE_BYTES = 30_000
"""Of JSON. Both Claude Code and Codex show a page of this size whole."""
_ITEM_BYTES = PAGE_BYTES - 1000
_LEAST_CHARACTERS = 600
_CHARACTERS_PER_ITEM = 40
"""How a limit on the length of texts is turned into one on the length of collections."""


def _size(value: object) -> int:
    """As the SDK writes it."""
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace"))


def fitted(value: Json, room: int = PAGE_BYTES) -> Json:
    """The value, with its longest texts and collections cut until it fits. `NAME_left_out` counts the items lost."""
    result, limit = value, room
    while _size(result) > room and limit > _LEAST_CHARACTERS:
        result, limit = _cut(value, limit), limit * 2 // 3
    return result


def _cut(value: Any, limit: int) -> Any:
    if isinstance(value, str):
        return shortened(value, limit)
    most = limit // _CHARACTERS_PER_ITEM
    if isinstance(value, list | tuple):
        return [_cut(each, limit) for each in value[:most]]
    if not isinstance(value, dict):
        return value
    result = {}
    for name, each in islice(value.items(), most):
        result[name] = _cut(each, limit)
        if isinstance(each, list | tuple | dict) and len(each) > most:
            result[f"{name}_left_out"] = len(each) - most
    return result


def page(offset: int, **parts: Sequence[Any]) -> Json:
    """As much of these texts and lists as fits, in order. `offset` counts the characters and items before the page."""
    result: Json = {}
    position, start, room = max(offset, 0), 0, PAGE_BYTES
    for name, whole in parts.items():
        rest = whole[position - start :] if position >= start else whole[:0]
        result[name] = _text_within(rest, room) if isinstance(rest, str) else _items_within(rest, room)
        position += len(result[name])
        start += len(whole)
        room -= _size({name: result[name]})
    return {**result, "next_offset": position} if position < start else result


def _text_within(text: str, room: int) -> str:
    text = text[: max(room, 0)]
    while text and _size(text) > room:
        text = text[: len(text) * 9 // 10]
    return text


def _items_within(items: Sequence[Any], room: int) -> list[Any]:
    taken = []
    for item in items:
        shown = fitted(item, _ITEM_BYTES) if isinstance(item, dict) else item
        room -= _size(shown) + len(",")
        if room < 0:
            break
        taken.append(shown)
    return taken


def file_page(data: bytes, offset: int, size: int) -> Json:
    """As much as fits of `data`, which lies at `offset` in a file of `size` bytes. It ends with a whole character."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text = _text_within(decoder.decode(data, final=offset + len(data) >= size), PAGE_BYTES)
    shown = text.encode(errors="surrogateescape")
    more = {"next_offset": offset + len(shown)} if offset + len(shown) < size else {}
    return {"text": shown.decode(errors="replace"), "size": size, **more}
