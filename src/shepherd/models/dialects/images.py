"""Images in the wire formats."""

from __future__ import annotations

import base64
import dataclasses
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from shepherd.models.protocol import Request
from shepherd.models.wire import Json
from shepherd.trace.messages import ImageContent, Message

_DATA_URL = re.compile(r"data:[^;,]+;base64,(.*)", re.DOTALL)
_UNSEEN = "[There is an image here, which you cannot be shown.]"


def _url(block: object) -> str:
    match block:
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"url": str(url)}} | {"image_url": str(url) | {"url": str(url)}}:
            return url
    return ""


def images_in(content: object) -> tuple[ImageContent, ...]:
    """The images whose bytes are in a message's blocks, if they are of a type that all providers read."""
    found = []
    blocks: Iterable[object] = content if isinstance(content, list) else ()
    for block in blocks:
        if inline := _DATA_URL.fullmatch(_url(block)):
            with suppress(ValueError):
                found.append(ImageContent.of(base64.b64decode(inline[1])))
    return tuple(found)


def linked_image(label: str, block: Json) -> Message | None:
    """If the block is a link to an image, a user's message that shows it under this label, in any format."""
    if not (url := _url(block)).startswith(("http://", "https://")):
        return None
    text = {"type": "text", "text": label}
    for_responses = [
        {**text, "type": "input_text"},
        {"type": "input_image", "image_url": url, "detail": "auto"},
    ]
    raw = {
        "anthropic": [text, {"type": "image", "source": {"type": "url", "url": url}}],
        "openai-chat": {"role": "user", "content": [text, {"type": "image_url", "image_url": {"url": url}}]},
        "openai-responses": [{"type": "message", "role": "user", "content": for_responses}],
    }
    return Message("user", label, raw=raw)


def without_images(request: Request) -> Request:
    """For a model that reads only text. It is told where each image was."""
    messages = tuple(
        replace(each, content=f"{each.content}\n{_UNSEEN}".lstrip("\n"), images=()) if each.images else each
        for each in request.messages
    )
    return dataclasses.replace(request, messages=messages)
