"""Editing a text file's bytes so that its line ends and its encoding stay as they are."""

from __future__ import annotations

import codecs
import os
import re
from difflib import SequenceMatcher
from heapq import nlargest
from typing import NamedTuple

from shepherd.errors import ShepherdError

_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_LINE_END = re.compile(rb"\r?\n")
_WIDE_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_SEARCHED_LINES, _SHOWN_LINES, _COMPARED_BYTES = 20_000, 30, 2000


class Edited(NamedTuple):
    data: bytes
    line: int
    """Where the first replacement begins."""
    replaced: int


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, if the data starts with that byte order mark."""
    return next((name for name, marks in _WIDE_MARKS.items() if data.startswith(marks)), None)


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _other_encoding(path: str, data: bytes) -> ShepherdError:
    encoding = wide_encoding(data) or "another encoding, such as Latin-1"
    return ShepherdError(
        f"{path} is not in UTF-8 but in {encoding}, which this change would damage. Nothing was changed.",
        hint="Use a command that keeps the encoding, such as iconv or Python.",
    )


def edit(path: str, data: bytes, old: str, new: str, every: bool) -> Edited:
    """Replace `old`, which must occur once unless `every` is set. `path` is for the errors."""
    before, after = os.fsencode(old), os.fsencode(new)
    accented = {each.encode(errors="ignore") for each in set(old + new) if not each.isascii()}
    if wide_encoding(data) or (any(each not in data for each in accented) and not _is_utf8(data)):
        raise _other_encoding(path, data)
    if is_binary(data):
        raise ShepherdError(
            f"{path} is binary, or is UTF-16 without a byte order mark. Nothing was changed.",
            hint="Change it with a command.",
        )
    if (
        _ESCAPED_BYTE.search(before) and before not in data and not _is_utf8(data)
    ):  # As `read_file` shows them.
        before, after = (_ESCAPED_BYTE.sub(_unescaped, part) for part in (before, after))
    is_literal = b"\r" in before and before in data  # Whoever spells out a CR may mean to change it.
    parts = [before] if is_literal else _LINE_END.split(before)
    pattern = re.compile(rb"\r?\n".join(map(re.escape, parts)))
    matches = list(pattern.finditer(data)) if before else []
    if not matches:
        raise ShepherdError(
            f"The old text is not in {path}.{_nearest(data, before)}",
            hint="Copy the file's text exactly, without line numbers.",
        )
    lines = [data.count(b"\n", 0, match.start()) + 1 for match in matches[:10]]
    if len(matches) > 1 and not every:
        raise ShepherdError(
            f"The old text is in {path} {len(matches)} times, from lines {', '.join(map(str, lines))}.",
            hint="Include more of its context.",
        )
    edited = pattern.sub(lambda match: after if is_literal else _with_ends_of(match, after), data)
    return Edited(edited, lines[0], len(matches))


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes.fromhex(match[1].decode())


def _with_ends_of(match: re.Match[bytes], new: bytes) -> bytes:
    """The new text, in which each line ends as the line does that it keeps, replaces or is put before."""
    data, old_lines, new_lines = match.string, _LINE_END.split(match[0]), _LINE_END.split(new)
    following = _LINE_END.search(data, match.end()) or _LINE_END.search(data, max(data.rfind(b"\n") - 1, 0))
    if following is None:
        return new
    ends = [*_LINE_END.findall(match[0]), following[0]]
    if len(set(ends)) == 1:
        return following[0].join(new_lines)
    chosen = []
    for _, start, stop, first, last in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        chosen += [ends[min(start + n, max(stop - 1, start), len(ends) - 1)] for n in range(last - first)]
    return b"".join(line + end for line, end in zip(new_lines[:-1], chosen, strict=False)) + new_lines[-1]


def _nearest(data: bytes, old: bytes) -> str:
    """A sentence that shows the lines most like `old`, or nothing if none are like it."""
    lines, wanted = data.splitlines()[:_SEARCHED_LINES], old.strip(b"\r\n").splitlines()
    if not lines or not wanted:
        return ""
    # The longest wanted line finds a few likely places cheaply. Only those are compared in full.
    anchor = max(range(len(wanted)), key=lambda n: len(wanted[n].strip()))
    words = set(re.findall(rb"\w+|\S", wanted[anchor][:_COMPARED_BYTES]))

    def overlap(number: int) -> float:
        own = set(re.findall(rb"\w+|\S", lines[number][:_COMPARED_BYTES]))
        return len(words & own) / (len(words | own) or 1)

    def likeness(start: int) -> float:
        found = b"\n".join(lines[start : start + len(wanted)])
        return SequenceMatcher(None, old[:_COMPARED_BYTES], found[:_COMPARED_BYTES]).ratio()

    best = max((max(n - anchor, 0) for n in nlargest(10, range(len(lines)), key=overlap)), key=likeness)
    if likeness(best) < 0.4:
        return ""
    shown = b"\n".join(line[:400] for line in lines[best : best + min(len(wanted), _SHOWN_LINES)])
    return f" The nearest match is at line {best + 1}:\n{shown.decode(errors='backslashreplace')}\n"


def rewritten(path: str, data: bytes, text: str) -> bytes:
    """The bytes with which `text` replaces the whole of a file, keeping its CRLF and its byte order mark."""
    if wide_encoding(data) or not (is_binary(data) or _is_utf8(data)):
        raise _other_encoding(path, data)
    new = text.encode(errors="replace")
    if data.startswith(codecs.BOM_UTF8):
        new = codecs.BOM_UTF8 + new.removeprefix(codecs.BOM_UTF8)
    if b"\r\n" in data and b"\r" not in new and (whole := re.match(rb"(?s).*\n", data)):
        return _with_ends_of(whole, new)
    return new
