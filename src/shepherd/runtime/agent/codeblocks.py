"""Taking a code block as the new text of a file. A small model writes code far better than it escapes it for JSON."""

from __future__ import annotations

import re
from collections.abc import Callable
from difflib import SequenceMatcher

from shepherd.trace import codec
from shepherd.trace.messages import ToolCall

_BLOCK = re.compile(r"^```[\w+-]*[ \t]*\n(.*?\n)```", re.MULTILINE | re.DOTALL)
_PATH = re.compile(r"[\w./-]{1,200}\.\w{1,10}")
_MOST_CANDIDATES = 20
_LEAST_SHARED = 0.6
"""The block must keep this much of the file's words, so that a short excerpt does not replace the whole."""


def write_call(reply: str, earlier: str, read: Callable[[str], bytes]) -> ToolCall | None:
    """A call that writes one of the reply's blocks over the file that it is a new version of, if there is one.

    The file has to be named in the reply or in the `earlier` text. `read` gives nothing for what is no file.
    """
    blocks = _BLOCK.findall(reply)[:_MOST_CANDIDATES]
    paths = list(dict.fromkeys(_PATH.findall(f"{reply}\n{earlier}")))[:_MOST_CANDIDATES] if blocks else []
    files = {path: read(path).decode(errors="replace") for path in paths}
    versions = [
        (_shared(text, block), path, block)
        for path, text in files.items()
        for block in blocks
        if text and len(text) <= 2 * len(block) and text.strip() != block.strip()
    ]
    shared, path, block = max(versions, default=(0, "", ""))
    if shared < _LEAST_SHARED:
        return None
    return ToolCall("write_file", codec.encode({"path": path, "content": block}).decode())


def _shared(old: str, new: str) -> float:
    words = old.split()
    matches = SequenceMatcher(None, words, new.split(), autojunk=False).get_matching_blocks()
    return sum(match.size for match in matches) / max(len(words), 1)
