"""Reading and writing the agents' settings files, which are JSON or TOML."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from shepherd.errors import InvalidValue

Document = dict[str, Any]

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+")|//.*|/\*(?s:.*?)\*/')


def read(path: Path) -> Document:
    """The settings in a file. One that is missing or empty has none."""
    try:
        return parse(path.read_text("utf-8-sig"), path.suffix)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        raise InvalidValue(f"Cannot read {path}: {reason}.", hint="Mend the file, or move it away.") from None


def parse(text: str, suffix: str) -> Document:
    if suffix == ".toml":
        return tomllib.loads(text)
    # Gemini CLI allows comments. Their lines are kept, so that an error names the right one.
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    document = json.loads(text) if text.strip() else {}
    if not isinstance(document, dict):
        raise ValueError("it does not hold a JSON object")
    return document


def table(document: Document, *keys: str) -> Document:
    """The table under these keys, or an empty one if something else is there."""
    for key in keys:
        value = document.get(key)
        document = value if isinstance(value, dict) else {}
    return document


def merged(base: Document, over: Document) -> Document:
    """`base` with the settings of `over`, table by table."""
    return base | {
        key: merged(table(base, key), value) if isinstance(value, dict) else value
        for key, value in over.items()
    }


def strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a document, with the nearest key above it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for each in value:
            yield from strings(each, key)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from strings(each, name)


def encode(document: Document, suffix: str) -> bytes:
    text = (
        tomli_w.dumps(document) if suffix == ".toml" else json.dumps(document, indent=2, ensure_ascii=False)
    )
    return text.encode(errors="backslashreplace")
