"""Token counts and model lists. They cost nothing and change nothing, so they are not recorded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shepherd.models.wire import Json

_MODELS = re.compile(r"(/v1beta|/v1alpha)?/models(?:/(\w[\w.:-]*))?")
_GEMINI_COUNT = re.compile(r"(/v1beta|/v1alpha)?/models/[\w.-]+:countTokens")
_ENCODED_FILE = re.compile(rb"[A-Za-z0-9+/]{1000,}")
_BYTES_PER_TOKEN, _TOKENS_PER_FILE = 4, 1500


@dataclass(frozen=True)
class Lookup:
    api: str
    """The name of its dialect."""
    method: str
    path: str
    """It is relative to the provider's base URL."""
    query: str
    headers: Mapping[str, str]
    data: bytes

    @property
    def is_count(self) -> bool:
        return self.method == "POST"

    def own_answer(self, model: str) -> Json:
        """An answer without the provider: an estimate of the tokens, or a list of just this model, if any."""
        if self.is_count:
            text, files = _ENCODED_FILE.subn(b"", self.data)
            tokens = len(text) // _BYTES_PER_TOKEN + files * _TOKENS_PER_FILE
            return {"totalTokens" if self.api == "gemini" else "input_tokens": tokens}
        if asked := self.path.partition("/models/")[2]:
            return self._described(asked)
        models = [self._described(model)] if model else []
        if self.api == "gemini":
            return {"models": models}
        return {"object": "list", "data": models, "has_more": False}

    def _described(self, model: str) -> Json:
        if self.api == "gemini":
            return {"name": f"models/{model}", "displayName": model}
        if self.api == "anthropic":
            return {"type": "model", "id": model, "display_name": model, "created_at": "1970-01-01T00:00:00Z"}
        return {"object": "model", "id": model, "created": 0, "owned_by": "shepherd"}


def locate(method: str, path: str, headers: Mapping[str, str]) -> tuple[str, str] | None:
    """If the request is a lookup, its `api` and `path`. The path that is given has no /v1."""
    if method == "POST" and path == "/messages/count_tokens":
        return "anthropic", f"/v1{path}"
    if method == "POST" and path == "/responses/input_tokens":
        return "openai-responses", path
    pattern = {"POST": _GEMINI_COUNT, "GET": _MODELS}.get(method)
    if not (found := pattern and pattern.fullmatch(path)):
        return None
    if found[1]:
        return "gemini", path
    if method == "POST" or "x-goog-api-key" in headers:
        return "gemini", f"/v1{path}"
    return ("anthropic", f"/v1{path}") if "anthropic-version" in headers else ("openai", path)
