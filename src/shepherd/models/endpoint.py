"""Where a model's API is and which key it takes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from urllib.parse import urlsplit

from shepherd.errors import ModelError
from shepherd.models.providers import Profile


class Endpoint:
    """A model's `url` and `key`. `address` is the URL without the parts that may hold a secret.

    The key is empty if none is set, and the URL if it is for the provider's SDK to choose.
    """

    def __init__(self, user: str, profile: Profile, *, may_log_in: bool = False) -> None:
        """`user` names who needs them, for errors. With `may_log_in`, the SDK has other ways than a key."""
        self.profile = profile
        names = profile.key_names
        self.key_name = next((name for name in names if os.environ.get(name)), names[0] if names else "")
        self.key = os.environ.get(self.key_name, "").strip()
        if not self.key and profile.own_key_variable:
            raise ModelError(f"{user} needs a key, and {self.key_name} is not set.", hint="Export it.")
        if not self.key and not profile.chosen_url and profile.needs_key and not may_log_in:
            raise self.missing_key(user)
        if not (self.key.isascii() and self.key.isprintable()):  # The HTTP library's error would quote it.
            raise ModelError(f"{self.key_name} holds a character that no key has.", hint="Copy it again.")
        self.url = profile.chosen_url or profile.default_url
        self.address = shown(self.url)
        if self.url and not self.address:
            raise ModelError(f"{profile.url_name} is not a URL.", hint="Write it as http://HOST:PORT/PATH.")

    def missing_key(self, user: str) -> ModelError:
        return ModelError(
            f"{user} needs a key, and {self.key_name} is not set.",
            hint=f"Export it, or set {self.profile.url_name} to a server that needs none.",
        )

    def redact(self, text: str, tokens: Iterable[str] = ()) -> str:
        """`tokens` are secrets that the SDK got by itself."""
        for secret in (self.key, *tokens):
            if len(secret) >= 8:
                text = text.replace(secret, "[key]")
        return text


def shown(url: str) -> str:
    """The URL without its password and query, or nothing if it is no URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    return ""
