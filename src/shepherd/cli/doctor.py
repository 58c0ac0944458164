"""Checking a host by really using a sandbox on it."""

from __future__ import annotations

import os
import platform
import shlex
import sys
import tempfile
from argparse import Namespace
from collections.abc import AsyncIterator

from shepherd.cli.project import open_store, project_directory
from shepherd.cli.sessions import command
from shepherd.cli.terminal import paint, safe, say_json
from shepherd.errors import ShepherdError
from shepherd.models import registry
from shepherd.runtime.scope import Scope
from shepherd.runtime.session import open as open_scope
from shepherd.trace.checkout import remove_tree
from shepherd.trace.store import store_directory

Finding = tuple[str, str, str]
"""The check, its status (ok, note or failed), and the detail or remedy."""

_STYLES = {"ok": "green", "note": "yellow", "failed": "red"}
_KEYS = {"anthropic": "ANTHROPIC", "openai": "OPENAI", "openai-responses": "OPENAI"}


@command
async def doctor(args: Namespace) -> int:
    host = f"Python {platform.python_version()}, {platform.system()} {platform.release()}, user id {os.geteuid()}"
    findings = [("host", "ok", host), _store(), *[each async for each in _sandbox()], _model()]
    for check, status, detail in findings:
        if args.json:
            say_json({"check": check, "status": status, "detail": detail})
        else:
            print(paint(f"{status:<7}", _STYLES[status]), f"{check:<10}", safe(detail))
    return int(any(status == "failed" for _, status, _ in findings))


def _store() -> Finding:
    path = store_directory(project_directory())
    if not os.path.isdir(path) or not os.listdir(path):
        return "store", "ok", f"none yet; it will be at {path}"
    try:
        with open_store() as store:
            return "store", "ok", f"{path}, with {len(store.branches())} branches"
    except ShepherdError as error:
        return "store", "failed", str(error)


async def _sandbox() -> AsyncIterator[Finding]:
    """The trial runs beside the store, because overlays work on some filesystems and not on others."""
    beside = os.path.dirname(store_directory(project_directory()))
    while not os.path.isdir(beside):
        beside = os.path.dirname(beside)
    try:
        scratch = tempfile.mkdtemp(prefix=".shepherd-doctor-", dir=beside)
    except OSError as error:
        yield (
            "sandbox",
            "failed",
            f"Cannot write in {beside}: {error.strerror}. Set SHEPHERD_STORE to another place.",
        )
        return
    try:
        os.makedirs(f"{scratch}/project/directory/inner")
        async with open_scope(f"{scratch}/project", store=f"{scratch}/store") as scope:
            for finding in await _probe(scope, scratch):
                yield finding
    except ShepherdError as error:
        yield "sandbox", "failed", str(error)
    finally:
        remove_tree(scratch)


async def _probe(scope: Scope, scratch: str) -> list[Finding]:
    await scope.sh("echo kept > file")
    seen = await (await scope.fork()).sh("cat file")
    private = await scope.sh("test ! -e ../store && test ! -w /usr")
    # `mv` would hide a failed rename by copying.
    renamed = await scope.sh(
        f'{shlex.quote(sys.executable)} -I -S -c \'import os; os.rename("directory", "moved")\''
    )
    contained = private.exit_code == 0 and not os.path.exists(f"{scratch}/project/file")
    return [
        (check, "ok", detail) if passed else (check, "failed", f"Expected: {detail}. {remedy}")
        for check, passed, detail, remedy in (
            (
                "sandbox",
                seen.stdout == "kept\n",
                "a fork sees a recorded change",
                "Try a store on ext4 or XFS.",
            ),
            (
                "isolation",
                contained,
                "commands cannot write to the host or see the store",
                "Run no agent here.",
            ),
            ("renames", renamed.exit_code == 0, "directories can be renamed", "Allow seccomp notifications."),
        )
    ]


def _model() -> Finding:
    if not (model := os.environ.get("SHEPHERD_MODEL")):
        return (
            "model",
            "note",
            "No default. Pass --model, as in anthropic:NAME or openai:NAME, or set SHEPHERD_MODEL.",
        )
    try:
        registry.check(model)
    except ShepherdError as error:
        return "model", "failed", f"SHEPHERD_MODEL: {error}"
    prefix = _KEYS.get(model.partition(":")[0])
    if prefix and not any(os.environ.get(f"{prefix}_{name}") for name in ("API_KEY", "BASE_URL")):
        return (
            "model",
            "note",
            f"{model} needs {prefix}_API_KEY, or {prefix}_BASE_URL for a server of your own.",
        )
    return "model", "ok", f"{model} (not called)"
