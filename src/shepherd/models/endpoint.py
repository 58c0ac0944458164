"""Where a provider's API is and which key it takes, as the environment says."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from shepherd.errors import ModelError


def url_variable(variables: str) -> str:
    """The variable that holds the base URL of the provider with this prefix."""
    return "GOOGLE_GEMINI_BASE_URL" if variables == "GEMINI" else f"{variables}_BASE_URL"


class Endpoint:
    """A provider's `url` and `key`. `address` is the URL without the parts that may hold a secret."""

    def __init__(self, user: str, variables: str, default_url: str, key_name: str = "API_KEY") -> None:
        """`variables` is the prefix of the environment variables, and `user` names who needs them, for errors."""
        name, url_name = f"{variables}_{key_name}", url_variable(variables)
        self.key = os.environ.get(name, "").strip()
        url = os.environ.get(url_name, "").strip()
        if not self.key and not url:
            raise ModelError(
                f"{user} needs a key, and {name} is not set.",
                hint=f"Export it, or set {url_name} to a server that needs none.",
            )
        if not (self.key.isascii() and self.key.isprintable()):  # The HTTP library's error would quote it.
            raise ModelError(f"{name} holds a character that no key has.", hint="Copy it again.")
        self.url = url or default_url
        if (address := _shown(self.url)) is None:
            raise ModelError(f"{url_name} is not a URL.", hint="Write it as http://HOST:PORT/PATH.")
        self.address = address

    def redact(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


def _shown(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    return None
