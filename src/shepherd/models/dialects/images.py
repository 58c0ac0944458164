"""Images, from one wire format to another. Between the two, an image is a URL, which may hold its data."""

from __future__ import annotations

import re

from shepherd.models.wire import Json
from shepherd.trace.messages import Message

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
_PORTABLE = re.compile(r"https?://|data:image/(png|jpeg|gif|webp);base64,")
"""What both OpenAI and Anthropic take."""


def image_url(block: Json) -> str | None:
    """None if the block is no image, or one that only its own provider can read, as an uploaded file."""
    match block:
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            url = f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"url": str(url)}} | {"image_url": str(url) | {"url": str(url)}}:
            pass
        case _:
            return None
    return url if _PORTABLE.match(url) else None


def image_message(label: str, url: str) -> Message:
    """A user's message that shows the image under this label, in whichever format it is sent."""
    source: Json = {"type": "url", "url": url}
    if inline := _DATA_URL.fullmatch(url):
        source = {"type": "base64", "media_type": inline[1], "data": inline[2]}
    text = {"type": "text", "text": label}
    for_responses = [
        {**text, "type": "input_text"},
        {"type": "input_image", "image_url": url, "detail": "auto"},
    ]
    raw = {
        "anthropic": [text, {"type": "image", "source": source}],
        "openai-chat": {"role": "user", "content": [text, {"type": "image_url", "image_url": {"url": url}}]},
        "openai-responses": [{"type": "message", "role": "user", "content": for_responses}],
    }
    return Message("user", label, raw=raw)
