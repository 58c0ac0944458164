"""Conversations, in a form that belongs to no provider."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from io import BytesIO
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from shepherd.errors import InvalidValue
from shepherd.trace.storage.objects import digest, put_stream

MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
_SIGNATURES: dict[MediaType, bytes] = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


def media_type_of(data: bytes) -> MediaType | None:
    """The type of an image that models can read, or None for any other data."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


class ImageContent(Struct, frozen=True, dict=True):
    """An image in a message. Make one with `ImageContent.of(data)`.

    An event holds only these fields. The store keeps the bytes once, under `blob`, as it does a file's.
    """

    media_type: MediaType
    blob: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0)]

    @classmethod
    def of(cls, data: bytes) -> ImageContent:
        if (media_type := media_type_of(data)) is None:
            raise InvalidValue("The data is not a PNG, JPEG, GIF or WebP image.", hint="Convert it to one.")
        key, size = put_stream(digest, BytesIO(data).read)
        image = cls(media_type, key.hex(), size)
        image.load_from(lambda: data)
        return image

    def load_from(self, source: Callable[[], bytes]) -> None:
        """Say where the bytes are, unless that is known. The source is no part of the image's value."""
        vars(self).setdefault("source", source)

    @property
    def data(self) -> bytes:
        source: Callable[[], bytes] | None = vars(self).get("source")
        if source is None:
            raise InvalidValue(
                f"The image {self.blob[:10]} has no bytes.", hint="Make it with ImageContent.of(data)."
            )
        return source()

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A model's request to run a tool. `arguments` is JSON text, exactly as the model wrote it."""

    name: str
    arguments: str = "{}"
    id: str = ""


class ToolSpec(Struct, frozen=True):
    """A tool as it is offered to a model. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Message(Struct, frozen=True, omit_defaults=True):
    """One message. `raw` maps a wire format to the provider's own blocks, which are sent back unchanged."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    raw: dict[str, Any] = {}
    images: tuple[ImageContent, ...] = ()
    """The images that follow the text, in a user's message or a tool's result."""


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens and cost. `input_tokens` includes the cached ones; `cost` is in US dollars, if known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    calls: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.calls + other.calls,
            sum(costs) if costs else None,
        )
