"""The page as one document, which may run its own script and style and nothing else."""

from __future__ import annotations

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from shepherd.trace import codec

_SCRIPTS = (
    *("dom", "source", "state", "address", "graph", "rows", "branch", "pieces", "files", "evaluations"),
    *("panes", "detail", "dialogs", "changes", "search", "main"),
)
"""The page's scripts, each after those that it needs. They are joined into one, so they share a scope."""


def _static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


@cache
def _template(live: bool) -> tuple[str, str]:
    script = '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    style = _static("style.css")
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    if live:
        policy += "; connect-src 'self'"
    before, after = _static("index.html").split("{data}")
    return before.replace("{policy}", policy).replace("{style}", style), after.replace("{script}", script)


def document(data: object = None) -> bytes:
    """With `data`, the page needs no server."""
    before, after = _template(data is None)
    return before.encode() + codec.encode(data).replace(b"<", b"\\u003c") + after.encode()
