"""Forking and recording the real Claude Code and Codex, which are in the directory $AGENT_BIN.

The model is scripted. Run this in a network namespace that has only loopback.
"""

import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from common import GIT, Table, Times, make_project, run, store_bytes

# isort: split
from agent_sessions import AGENTS, NO_TELEMETRY
from model_server import ModelServer, turn

import shepherd as sp

_CALLS, _EARLY, _LATE, _ROUNDS = 25, 5, 100, 5
_STAMP = "echo $EPOCHREALTIME > stamp"


class _Script:
    """Each command prints 2 KB and changes a file."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.calls, self.seconds = agent, 0, 0.0

    def __call__(self, body: dict[str, Any]) -> object:
        time.sleep(self.seconds)
        if (number := turn(body) + 1) >= self.calls:
            return "Done."
        return self.agent.shell(f"{_STAMP}; seq {number}000 {number}400 | tee -a notes")


def _project(directory: Path, args: Namespace) -> Path:
    if args.project:
        return Path(shutil.copytree(args.project, directory, symlinks=True))
    run(*GIT, "init", "-q", make_project(directory, 500))
    return directory


async def _until_next_command(root: sp.Scope, call: sp.Commit, script: _Script, number: int) -> float:
    script.calls, start = number + 1, time.time()
    fork = await root.fork(call)
    await fork.resume()
    seconds = float(await fork.read("stamp")) - start
    (restart,) = (each.event for each in fork.log() if each.event.kind == "process.restart")
    assert restart.restored, restart.notes
    await fork.discard()
    return seconds


async def _forks(table: Table, name: str, project: Path, script: _Script) -> None:
    """Each round opens the project anew, so that no image is in memory."""
    script.calls, script.seconds = _LATE + 1, 0
    async with sp.open(project) as root:
        await root.sh(f"export {NO_TELEMETRY}")
        await root.run(sp.wrap(script.agent.command))
        calls = [each for each in root.log() if each.event.kind == "model.intent"]
    first, later, bash = {_EARLY: Times(), _LATE: Times()}, {_EARLY: Times(), _LATE: Times()}, Times()
    for _ in range(_ROUNDS):
        async with sp.open(project) as root:
            await root.sh("true")
            for number in (_EARLY, _LATE):
                for times in (first, *[later] * 4):
                    times[number].append(await _until_next_command(root, calls[number - 1], script, number))
                    with bash.sample():
                        subprocess.run(["bash", "-c", "true"], check=True)
    for label, times in (("a later fork", later), ("the first fork", first)):
        early, late = times[_EARLY], times[_LATE]
        table.within(
            f"{name}: from {label} at call {_EARLY} to its next command", early, "`bash -c true`", bash, 60
        )
        table.within(f"{name}: the same at call {_LATE}", late, f"call {_EARLY}", early, 1.5)


def _sessions(table: Table, name: str, project: Path, script: _Script) -> None:
    """Both are whole commands. The first run of each is not timed: it imports the project, or sets up the home."""
    variable, _, value = NO_TELEMETRY.partition("=")
    unwrapped = list(script.agent.command)
    if name == "codex":  # It takes its provider from its settings alone, and has a sandbox of its own.
        provider = f"{{name='OpenAI',base_url='{os.environ['OPENAI_BASE_URL']}',env_key='OPENAI_API_KEY'}}"
        settings = (
            "model_provider=own",
            f"model_providers.own={provider}",
            "sandbox_mode=danger-full-access",
        )
        unwrapped[1:1] = [f"--config={each}" for each in settings]
    wrapped = [sys.executable, "-m", "shepherd", "wrap", "-e", NO_TELEMETRY, "--", *script.agent.command]
    ours, theirs, sizes = Times(), Times(), []
    for script.calls, script.seconds in ((2, 0), *[(_CALLS, 1.0)] * 3):
        for command, times in ((wrapped, ours), (unwrapped, theirs)):
            with (times if script.seconds else Times()).sample():
                env = {**os.environ, variable: value}
                done = subprocess.run(
                    command, cwd=project, env=env, stdin=subprocess.DEVNULL, capture_output=True
                )
            assert b"Done." in done.stdout, done.stderr.decode()
        sizes.append(store_bytes(project))
    table.within(f"{name}: {_CALLS} calls that take 1 s each", ours, "unwrapped", theirs, 1.05)
    each = (sizes[1] - sizes[0]) / _CALLS / 1e6
    table.row(f"{name}: disk for each of those calls", f"{each:.1f} MB", "", "", "at most 5 MB", each <= 5)


async def forking(table: Table, scratch: Path, args: Namespace) -> None:
    if not os.environ.get("AGENT_BIN"):
        table.row("Claude Code and Codex", "not measured without $AGENT_BIN", "", "")
        return
    os.environ["PATH"] = f"{os.environ['AGENT_BIN']}:{os.environ['PATH']}"
    for name, agent in AGENTS.items():
        (scratch / name / "home").mkdir(parents=True)
        os.environ["HOME"] = str(scratch / name / "home")
        with ModelServer(script := _Script(agent), connection="keep-alive") as server:
            os.environ.update(server.env)
            await _forks(table, name, _project(scratch / name / "forks", args), script)
            _sessions(table, name, _project(scratch / name / "sessions", args), script)
