"""The user's file of endpoints, key variables and prices.

A trace, a bundle or loaded code can name any model, so a name never says where a key is sent. Only this file and the
environment do.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shepherd.errors import ModelError

_Amount = Annotated[float, Meta(ge=0, le=1e9)]
_EXAMPLE = '["openai:NAME"], with the quotes, and under it base_url, key_variable, price or wait'


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. Cached and written tokens cost as much as other input, unless given."""

    input: _Amount
    output: _Amount
    cached: _Amount | None = None
    cache_write: _Amount | None = None


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of one model, or of all of a provider's."""

    provider: str = ""
    """For a provider of the user's own, the built-in one whose API it serves."""
    base_url: str = ""
    key_variable: Annotated[str, Meta(pattern=r"\A[A-Z_][A-Z0-9_]*\Z")] = ""
    """Its name is shown in errors, so the pattern keeps out a key that was written in its place."""
    price: Price | None = None
    wait: _Amount | None = None


def path() -> str:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.environ.get("SHEPHERD_MODELS") or os.path.join(home, "shepherd", "models.toml")


def load(providers: Collection[str]) -> dict[str, Entry]:
    """The file's tables by name. `providers` are the built-in ones."""
    try:
        return _parsed(Path(path()).read_text(encoding="utf-8-sig"), tuple(providers))
    except OSError as error:
        if not os.environ.get("SHEPHERD_MODELS") and not os.path.exists(path()):
            return {}
        raise ModelError(
            f"{path()} cannot be read ({error.strerror}).",
            hint="Mend that, or name another file in SHEPHERD_MODELS.",
        ) from None
    except UnicodeDecodeError:
        raise ModelError(f"{path()} is not UTF-8.", hint="Save it in that encoding.") from None
    except ValueError as error:
        raise ModelError(f"{path()} cannot be used: {error}.", hint=f"Write {_EXAMPLE}.") from None


@lru_cache(1)
def _parsed(text: str, providers: tuple[str, ...]) -> dict[str, Entry]:
    import tomllib

    entries = {}
    tables = tomllib.loads(text)
    for name, table in tables.items():
        try:
            entry = entries[name] = msgspec.convert(table, Entry)
        except msgspec.ValidationError as error:
            raise ValueError(f"in [{name}], {error}") from None
        provider, colon, _ = name.partition(":")
        is_new = not colon and name not in providers
        if is_new and (entry.provider not in providers or not entry.base_url):
            raise ValueError(f"[{name}] needs a base_url, and as its provider one of {', '.join(providers)}")
        if entry.provider and not is_new:
            raise ValueError(f"[{name}] cannot set provider, which is for a table with a new name")
        if provider not in providers and provider not in tables:
            raise ValueError(f"in [{name}], there is no provider {provider}")
    return entries
