"""Checking a host by really using a sandbox on it."""

from __future__ import annotations

import os
import platform
import shlex
import sqlite3
import sys
import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator

from shepherd.cli import containers, flags
from shepherd.cli.project import open_store, project_directory
from shepherd.cli.sessions import command
from shepherd.cli.terminal import say, say_json
from shepherd.errors import ShepherdError
from shepherd.models import registry
from shepherd.models.providers import profile_of
from shepherd.runtime.opening import open as open_scope
from shepherd.runtime.scope import Scope
from shepherd.sandbox.overlay import network
from shepherd.sandbox.portable.backend import landlock_version
from shepherd.trace.directory import mappings
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage import datahome
from shepherd.trace.storage.location import STORE_NAME, Location, find_store
from shepherd.trace.storage.sizes import disk_use, format_size

Finding = tuple[str, str, str]
"""The check, its status (ok, note or failed), and the detail or remedy."""

_STYLES = {"ok": "green", "note": "yellow", "failed": "red"}
_WAL_FIXED: dict[tuple[int, int], tuple[int, int, int]] = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}
"""The older lines of SQLite that got the fix for its WAL-reset bug."""


def declare_doctor(parser: ArgumentParser) -> None:
    flags.add_json(parser)
    parser.set_defaults(run=doctor)
    parser.epilog = "Example: shepherd doctor"


@command
async def doctor(args: Namespace) -> int:
    host = f"Python {platform.python_version()}, {platform.system()} {platform.release()}, user id {os.geteuid()}"
    findings = [
        ("host", "ok", host),
        _store(),
        _sqlite(),
        *[each async for each in _sandbox()],
        _network(),
        _model(),
    ]
    if engine := containers.engine():
        findings.insert(1, _container(engine, findings))
    if args.json:
        say_json([{"check": check, "status": status, "detail": detail} for check, status, detail in findings])
    else:
        for check, status, detail in findings:
            say((f"{status:<7}", _STYLES[status]), f" {check:<10} {detail}")
    return 1 if any(status == "failed" for _, status, _ in findings) else 0


def _container(engine: str, findings: list[Finding]) -> Finding:
    if any(finding[:2] == ("processes", "ok") for finding in findings):
        return "container", "ok", f"{engine}, with all that overlays and process forks need"
    if not (flags := containers.missing_flags(engine, _beside_cache())):
        return "container", "note", f"{engine}. No flag is missing, so the cause below lies with its host."
    how = "Give the pod the equivalent of" if engine == "Kubernetes" else "Start it again with"
    return "container", "failed", f"{engine}. {how}: {' '.join(flags)}"


def _beside_cache() -> str:
    location = _location()
    return _nearest_directory(
        os.path.dirname(location.store if location.cache == location.inner_cache else location.cache)
    )


def _location() -> Location:
    """Where the project's store is, or where a new one would be made."""
    project, stores = project_directory(), datahome.stores_directory()
    if stores and datahome.make_writable(stores):
        new = os.path.join(stores, "new")
    else:
        new = os.path.join(project, STORE_NAME)
    return Location(find_store(project) or new, project)


def _store() -> Finding:
    path = _location().store
    if not os.path.isdir(path) or not os.listdir(path):
        return "store", "ok", f"none yet; it will be in {os.path.dirname(path)}"
    try:
        with open_store() as store:
            return "store", "ok", f"{path}: {len(store.refs.all())} branches, {format_size(disk_use(path))}"
    except ShepherdError as error:
        return "store", "failed", str(error)


def _nearest_directory(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _is_on_network(directory: str) -> bool:
    fd = os.open(directory, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        return mappings.filesystem_type(fd) in mappings.NETWORK_FILESYSTEMS
    finally:
        os.close(fd)


def _sqlite() -> Finding:
    """The two known ways in which SQLite's write-ahead log can be damaged."""
    notes, version = [], sqlite3.sqlite_version_info
    if _is_on_network(_nearest_directory(_location().store)):
        notes.append(
            "The store is on a network filesystem, where use from two hosts at once corrupts it. "
            "Set SHEPHERD_STORE to a local directory."
        )
    if version < _WAL_FIXED.get(version[:2], (3, 51, 3)):
        notes.append(
            f"SQLite {sqlite3.sqlite_version} can, very rarely, corrupt a store that several processes write at "
            "once. Use a Python with SQLite 3.51.3 or later for that, unless your distribution has patched it."
        )
    return ("sqlite", "note", " ".join(notes)) if notes else ("sqlite", "ok", sqlite3.sqlite_version)


async def _sandbox() -> AsyncIterator[Finding]:
    """Try each backend beside the cache, because overlays work on some filesystems and not on others."""
    beside = _beside_cache()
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
        for backend in ("overlay", "portable"):
            os.makedirs(f"{scratch}/{backend}/project/directory/inner")
            yield (finding := await _try(backend, f"{scratch}/{backend}"))
            if backend == "overlay" and finding[1] == "ok":
                yield await _try_processes(f"{scratch}/{backend}")
    finally:
        remove_tree(scratch)


async def _try(backend: str, scratch: str) -> Finding:
    if backend == "portable" and not landlock_version():
        return (
            backend,
            "note",
            "No Landlock (Linux 6.2 or later), so it runs only if chosen, and confines nothing.",
        )
    try:
        async with open_scope(f"{scratch}/project", store=f"{scratch}/store", backend=backend) as scope:
            failed = await _probe(scope, scratch)
    except ShepherdError as error:
        return backend, "failed", str(error)
    if failed:
        return backend, "failed", failed
    return backend, "ok", "forks and renames work; commands cannot write to the host or read the store"


async def _try_processes(scratch: str) -> Finding:
    """Fork a shell that has a word in its memory alone."""
    async with open_scope(f"{scratch}/project", store=f"{scratch}/store", backend="overlay") as scope:
        await scope.sh("mkfifo go said; (word=kept; read < go; echo $word > said) &")
        fork = await scope.fork()
        with warnings.catch_warnings(action="ignore"):
            said = await fork.sh("echo > go; cat said", timeout=10)
        notes = [note for commit in fork.log() for note in getattr(commit.event, "notes", ())]
    if notes or said.stdout != "kept\n":
        why = notes[0].rpartition("its memory: ")[2] if notes else "a restored process did not answer."
        return "processes", "note", f"Forks start background processes again, without their memory: {why}"
    return "processes", "ok", "forks keep background processes with their memory"


async def _probe(scope: Scope, scratch: str) -> str:
    """What does not work, with the remedy. Empty if all does."""
    await scope.sh("echo kept > file")
    if (await (await scope.fork()).sh("cat file")).stdout != "kept\n":
        return "A fork did not see a recorded change. Set SHEPHERD_STORE to a place on ext4, XFS or Btrfs."
    outside = shlex.quote(scratch)
    read = await scope.sh(f"touch {outside}/escaped; cat {outside}/store/.gitignore")
    if (
        read.exit_code == 0
        or os.path.exists(f"{scratch}/escaped")
        or os.path.exists(f"{scratch}/project/file")
    ):
        return "A command reached outside its sandbox. Run no agent with this backend here."
    # `mv` would hide a failed rename by copying.
    rename = 'import os; os.rename("directory", "moved")'
    renamed = await scope.sh(shlex.join([sys.executable, "-I", "-S", "-c", rename]))
    if renamed.exit_code:
        return "A directory could not be renamed. Allow seccomp notifications on this host."
    return ""


def _network() -> Finding:
    try:
        return "network", "ok", f"--network can use {network.program()}"
    except ShepherdError as error:
        return "network", "note", str(error)


def _model() -> Finding:
    if not (model := os.environ.get("SHEPHERD_MODEL")):
        return (
            "model",
            "note",
            "No default. Pass --model, as in anthropic:NAME or openai:NAME, or set SHEPHERD_MODEL.",
        )
    try:
        registry.check(model)
        profile = profile_of(model)
    except ShepherdError as error:
        return "model", "failed", f"SHEPHERD_MODEL: {error}"
    if (
        profile
        and profile.needs_key
        and not profile.chosen_url
        and not any(map(os.environ.get, profile.key_names))
    ):
        return (
            "model",
            "note",
            f"{model} needs {profile.key_names[0]}, or {profile.url_name} for a server of your own.",
        )
    return "model", "ok", f"{model} (not called)"
