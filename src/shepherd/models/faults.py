"""Reading what a server says when a call fails."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

_CONTEXT_FULL = re.compile(
    r"context[_ ](length|size|window|limit)|exceed_context|maximum (context|model length|prompt length)"
    r"|(prompt|input) is too long|input (token count|length|tokens)\b.{0,40} exceeds? the",
    re.IGNORECASE,
)
_BUSY = re.compile(
    r"overload|rate[_ ]?limit|throttl|too many requests|resource_exhausted|service_?unavailable"
    r"|insufficient_system_resource|'code': '?(429|503|529)\b",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|insufficient (balance|credits)", re.IGNORECASE)


def _error_in(body: object) -> object:
    if isinstance(body, list) and len(body) == 1:  # As Gemini sends it.
        return _error_in(body[0])
    if isinstance(body, dict) and (inner := body.get("error") or body.get("response")):
        return _error_in(inner)
    return body


def detail_of(body: object) -> str:
    """What a server said went wrong, on one line. It is cut between words, so that a key is never split."""
    error = _error_in(body)
    if isinstance(error, dict):
        error = error.get("message") or error
    text = " ".join(str(error or "no detail").split())
    return text if len(text) <= 500 else f"{text[:500].rpartition(' ')[0]} ..."


@dataclass
class Fault(Exception):
    """One failed attempt at a call."""

    status: int
    """It is 0 if the server was not reached, and 200 if the reply began and did not end well."""
    body: object
    headers: Mapping[str, str] = field(default_factory=dict)
    tokens: tuple[str, ...] = ()
    """The request's credentials, which the body may quote."""

    @property
    def _said(self) -> str:
        return str(_error_in(self.body))

    @property
    def detail(self) -> str:
        return detail_of(self.body)

    def value_of(self, name: str) -> object:
        error = _error_in(self.body)
        return error.get(name) if isinstance(error, dict) else None

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or bool(_OUT_OF_CREDIT.search(self._said))

    @property
    def is_busy(self) -> bool:
        """Whether it is a rate limit or an overload, which waiting will mend."""
        if self.is_out_of_credit:
            return False
        may_be = self.status == 200 or self.status >= 500
        return self.status in (429, 503, 529) or (may_be and bool(_BUSY.search(self._said)))

    @property
    def is_transient(self) -> bool:
        return not self.is_out_of_credit and (self.status in (0, 200, 408, 409) or self.status >= 500)

    @property
    def is_context_full(self) -> bool:
        may_be = self.status in (200, 400, 422, 500)
        return self.status == 413 or (may_be and bool(_CONTEXT_FULL.search(self._said)))

    @property
    def filtered_for(self) -> list[str] | None:
        """If a content filter refused the prompt, the categories that it names."""
        if self.value_of("code") != "content_filter":
            return None
        match self.value_of("innererror"):
            case {"content_filter_result": dict(results)}:
                return [
                    name for name, each in results.items() if isinstance(each, dict) and each.get("filtered")
                ]
        return []

    @property
    def retry_after(self) -> float:
        """The seconds that the server asks for, or 0."""
        from email.utils import parsedate_to_datetime

        text = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0, float(self.headers.get("retry-after-ms", "")) / 1000)
        with suppress(ValueError):
            return max(0, float(text))
        with suppress(ValueError):
            return max(0, parsedate_to_datetime(text).timestamp() - time.time())
        return 0
