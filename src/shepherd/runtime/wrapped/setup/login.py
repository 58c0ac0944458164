"""A user's login with a provider. Nothing of it but its kind enters the sandbox."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence
from functools import lru_cache
from time import monotonic
from urllib.parse import parse_qsl, urlsplit

from shepherd.errors import ModelError

STAND_IN = "shepherd-gateway"
_SECRET_NAME = re.compile(r"auth|key|token|secret|password|cookie|sig", re.IGNORECASE)
"""The headers and parts of a URL that are taken out of what a provider sends back."""
_KEY_SECONDS = 300
"""How long both agents keep the key that a command has printed."""


class Login:
    """A provider's `url`, and the `headers` that say who is calling. `address` is the URL less any secret."""

    def __init__(self, url: str, headers: Mapping[str, str], source: str) -> None:
        """`source` names the setting that gave the URL, for errors."""
        self.source = source
        try:
            parts = urlsplit(url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or not url.isprintable():
            raise ModelError(f"{source} is not a URL.", hint="Write it as http://HOST:PORT/PATH.")
        self.url, self.address = url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.headers = {name.lower(): value.strip() for name, value in headers.items()}
        if not all(text.isascii() and text.isprintable() for pair in self.headers.items() for text in pair):
            raise ModelError(
                "The agent's key, or one of its headers, holds a character that none has.",
                hint="Copy it again.",
            )
        if parts.username:
            self.headers.pop("authorization", None)
        pairs = [*self.headers.items(), *parse_qsl(parts.query), ("password", parts.password or "")]
        values = [value for name, value in pairs if _SECRET_NAME.search(name)]
        secrets = {value.removeprefix("Bearer ") for value in values}
        self._secrets = sorted((each for each in secrets if len(each) >= 8), key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text


def expired(agent: str, program: str) -> ModelError:
    return ModelError(
        f"Your {agent} login has expired, and Shepherd does not renew it, since it never writes to your home.",
        hint=f"Send one prompt with `{program}` outside Shepherd, and then try again.",
    )


def printed_key(command: Sequence[str], setting: str) -> str:
    """The key that the user's own command prints. The command runs outside the sandbox."""
    return _printed_key(tuple(command), setting, monotonic() // _KEY_SECONDS)


@lru_cache(maxsize=8)
def _printed_key(command: tuple[str, ...], setting: str, period: float) -> str:
    hint = "Run it yourself to see why."
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelError(f"The command in {setting} failed ({type(error).__name__}).", hint=hint) from None
    if done.returncode or not done.stdout.strip():
        raise ModelError(f"The command in {setting} gave no key (status {done.returncode}).", hint=hint)
    return done.stdout.decode(errors="replace").strip()
