"""Text from an agent or a file, made fit to show: control characters are spelt out."""

from __future__ import annotations

import re

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = safe(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def excerpt(text: str, lines: int) -> list[str]:
    """The start and the end of a text."""
    kept = text.rstrip().split("\n") if text.strip() else []
    if len(kept) > lines:
        kept[lines // 2 : -(lines // 2)] = [f"… {len(kept) - lines // 2 * 2} more lines"]
    return [safe(line if len(line) <= 400 else line[:400] + "…") for line in kept]


def shortened(text: str, limit: int) -> str:
    """The text, or its start and its end if it is longer than `limit`."""
    cut = len(text) - limit
    if cut <= 0:
        return text
    return f"{text[: limit // 2]}\n[... {cut} characters cut ...]\n{text[-(limit // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
