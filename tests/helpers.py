"""What several test files share."""

import asyncio
import json
import os
import shlex
import sqlite3
import subprocess
import sys
import textwrap
import time
import zlib
from contextlib import closing
from pathlib import Path

import pytest

import shepherd as sp
from shepherd.trace.storage.location import Location, find_store

PYTHON = shlex.quote(sys.executable)
SHEPHERD = [sys.executable, "-m", "shepherd"]
call = sp.ScriptedModel.call
fork_server = None
"""Set with --preload."""


def seeds(short, full):
    """The first few of them always run, and the rest with --full."""
    return [pytest.param(seed, marks=[pytest.mark.full] * (seed >= short)) for seed in range(full)]


def cli(directory, *args, status=0, env=None, **options):
    """Run the real command. No outcome may come with a traceback."""
    words, env = list(map(str, args)), {**os.environ, **(env or {})}
    done = fork_server.run(directory, words, env) if fork_server and not options else None
    done = done or subprocess.run(
        [*SHEPHERD, *words],
        cwd=directory,
        env=env,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        **({} if "input" in options else {"stdin": subprocess.DEVNULL}),
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


DYING = """
import os, sys
from shepherd.cli.main import main
left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event in ("os.rename", "os.link", "os.remove", "os.rmdir", "os.setxattr", "shutil.copyfile"):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(count)
sys.exit(main(sys.argv[2:]))
"""


def dies_after(steps, directory, *args):
    """Run a command that dies once it has renamed, copied or removed so many files. False if it finished first."""
    done = subprocess.run(
        [sys.executable, "-B", "-c", DYING, str(steps), *args], cwd=directory, capture_output=True
    )
    assert done.returncode in (0, 9), done.stderr
    return done.returncode == 9


def in_namespaces(flags, setup, script, *args):
    """Run Python in namespaces of its own, as their root, after some shell commands. Gives its output."""
    command = ["unshare", "--user", "--map-root-user", *flags, "sh", "-ec", f'{setup}; exec "$@"', "sh"]
    python = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    env = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    done = subprocess.run([*command, *python], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def store_of(project):
    """The directory of the project's store, or None."""
    found = find_store(os.path.realpath(project))
    return found and Path(found)


def cache_of(project):
    return Path(Location(str(store_of(project)), os.path.realpath(project)).cache)


def database(project):
    return closing(sqlite3.connect(store_of(project) / "store.db", isolation_level=None))


def json_lines(directory, *args, **options):
    return [json.loads(line) for line in cli(directory, *args, "--json", **options).stdout.splitlines()]


def json_value(directory, *args, **options):
    return json.loads(cli(directory, *args, "--json", **options).stdout)


def git(directory, *args, check=True):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "init.defaultBranch=main"]
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    return subprocess.run(
        ["git", *identity, *args], cwd=directory, env=env, capture_output=True, text=True, check=check
    )


def make_repository(directory):
    git(directory, "init", "-q")
    git(directory, "add", "-A")
    git(directory, "commit", "-qm", "Start")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def on_disk(directory):
    """Every file and link under a real directory, with its mode, but not the store or `.git`."""
    found = {}
    for path in Path(directory).rglob("*"):
        name = path.relative_to(directory)
        if name.parts[0] not in (".shepherd", ".git") and (path.is_symlink() or path.is_file()):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes()
            found[str(name)] = (content, path.lstat().st_mode)
    return found


async def out(scope, command):
    """The output of a command that has to succeed."""
    done = await scope.sh(command)
    assert done.exit_code == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def kinds(scope):
    return [commit.event.kind for commit in scope.log()]


def commits(scope, kind):
    return [commit for commit in scope.log() if commit.event.kind == kind]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def print_record(scope):
    """For a test whose record depends on timing, so that a failure shows it."""
    for commit in scope.log():
        print(commit.index, commit.event.kind, commit.event.at, *commit.info.get("wakes", ()))


def is_suspended_in(function):
    """Whether some asyncio task is waiting inside this coroutine function."""
    for task in asyncio.all_tasks():
        awaited = task.get_coro()
        while hasattr(awaited, "cr_code"):
            if awaited.cr_code is function.__code__:
                return True
            awaited = awaited.cr_await
    return False


def processes_with(marker, where="cmdline"):
    """The ids of the host's processes whose command line, or environment, holds this text."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / where).read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return found


def png(width=1, height=1, noise=0):
    """A grey PNG, with `noise` random bytes in a chunk that readers pass over."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + bytes([8, 0, 0, 0, 0]))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\x80" * width) * height))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"paDd", os.urandom(noise)) + pixels + chunk(b"IEND", b"")
