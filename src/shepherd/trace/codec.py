"""JSON as the store writes it.

Python spells bytes that are not UTF-8, as in some file names, with lone surrogates. msgspec refuses those,
so such values take a slower path through the standard library, which escapes them.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json

        return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def encodable(value: T) -> T:
    """The value with a question mark for each byte that is not UTF-8, since no API accepts those."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json

        value = json.loads(
            json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
        )
    return value


class Decoder(Generic[T]):
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._fast: msgspec.json.Decoder[T] = msgspec.json.Decoder(kind)

    def __call__(self, data: bytes) -> T:
        try:
            return self._fast.decode(data)
        except msgspec.DecodeError:
            import json

            value: T = msgspec.convert(json.loads(data), self._kind)
            return value


decode: Decoder[Any] = Decoder(Any)
