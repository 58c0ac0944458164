"""`shepherd demo`: a meta-agent rescues a bad edit, and a server is forked. Only the model is scripted."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from shepherd import _api as sp
from shepherd.cli import views
from shepherd.cli.project import has_store
from shepherd.cli.sessions import command
from shepherd.cli.terminal import say
from shepherd.errors import ShepherdError
from shepherd.presentation.summary import summary
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage.location import STORE_NAME

LABEL = "demo"
"""The label on the first commit of a demo's store, by which `shepherd ui` knows to use the scripted model."""
_KEPT = 4
"""How many earlier demos' projects are kept."""
_BUGGY = "    return ordered[middle]\n"
_FILES = {
    "stats.py": f"def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n{_BUGGY}",
    "test_stats.py": """\
import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(median([9, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
""",
}
_TESTS = f"{shlex.quote(sys.executable)} -B -m unittest -q"
_AVERAGE = "(ordered[middle - 1] + ordered[middle]) / 2"
_EDITS = {
    "": f"    return {_AVERAGE}\n",
    "Use the mean.": "    return sum(ordered) / len(ordered)\n",
    "Treat odd and even lengths apart.": f"    if len(ordered) % 2:\n    {_BUGGY}    return {_AVERAGE}\n",
    "Take the lower middle value.": "    return ordered[(len(ordered) - 1) // 2]\n",
}
"""What the scripted model writes, by the hint that it was given."""

_COUNTER = """\
import itertools
for count in itertools.count(1):
    open("ask").read()
    with open("answer", "w") as answer:
        print(count, file=answer)
"""
"""A server that keeps its count in memory alone. It is asked through two FIFOs, which every backend has."""

_NEXT = """\
To do the same on your own project, with the agent that you already use:

  cd my-project
  shepherd wrap --name fix -- claude    # or codex; with a model's key, `shepherd run "Fix the test"` needs neither
  shepherd log fix                      # find the turn at which it went wrong
  shepherd fork fix@t3 retry --note "Leave the public API alone"
  shepherd resume retry
  shepherd apply retry                  # the only command that writes to your files"""


def _script(request: sp.Request) -> str | sp.ToolCall:
    hint = next((hint for hint in _EDITS if hint and any(hint in m.content for m in request.messages)), "")
    call = sp.ScriptedModel.call
    turns: list[str | sp.ToolCall] = [
        call("read_file", path="stats.py"),
        call("edit_file", path="stats.py", old=_BUGGY, new=_EDITS[hint]),
        "Fixed the median.",
    ]
    return turns[min(request.turn, 2)]


MODEL = sp.ScriptedModel(_script)


@sp.task
async def fix(issue: str) -> str:  # type: ignore[empty-body]
    """Fix the issue."""


def _heading(text: str) -> None:
    say("\n", (text, "bold"))


async def _passes(scope: sp.Scope, label: str) -> bool:
    tests = await scope.sh(_TESTS)
    failed = [line.split()[1] for line in tests.stderr.splitlines() if line.startswith(("FAIL:", "ERROR:"))]
    verdict = f"tests FAIL: {', '.join(failed) or tests.stderr.strip()}" if tests.exit_code else "tests pass"
    say(f"   {label}", (verdict, "red" if tests.exit_code else "green"))
    return tests.exit_code == 0


@sp.task
async def rescue(worker: sp.Task, issue: str) -> bool:
    """Let the worker try. If the tests fail, go back to before its edit and try several hints at once."""
    here = sp.current()
    _heading(f"1. An agent is asked to fix a bug: {issue}")
    first = await here.fork(name="first-try")
    await first.run(worker, issue)
    log = first.log()
    edit = next(commit for commit in log if commit.event.kind == "edit.intent")
    for commit in log:
        if commit.event.kind == "model.outcome":
            say(f"   first-try@{commit.index:<3}{summary(commit.event)[:90]}")
    if await _passes(first, ""):
        await here.merge(first)
        return True

    asked = next(commit for commit in reversed(log[: edit.index]) if commit.event.kind == "model.intent")
    before = log[asked.index - 1]
    _heading(
        f"2. A meta-agent forks first-try@{before.index}, before that edit: files and conversation together."
    )
    hints, started = [hint for hint in _EDITS if hint], time.perf_counter()
    tries = [await here.fork(before, name=f"retry-{number + 1}") for number in range(len(hints))]
    say(f"   {len(tries)} forks in {(time.perf_counter() - started) * 1000:.1f} ms")

    _heading("3. Each fork gets another hint, and all carry on at once.")
    for fork, hint in zip(tries, hints, strict=True):
        await fork.inject(hint)
    await asyncio.gather(*(fork.resume() for fork in tries))
    passed = [
        fork
        for fork, hint in zip(tries, hints, strict=True)
        if await _passes(fork, f"{fork.name}  {hint:<36}")
    ]
    if passed:
        _heading(f"4. It merges the one that passes, {passed[0].name}.")
        await here.merge(passed[0])
    return bool(passed)


async def _counts(scope: sp.Scope, times: int) -> str:
    asked = await scope.sh(f"for _ in $(seq {times}); do echo > ~/ask; cat ~/answer; done", timeout=20)
    return ", ".join(asked.stdout.split())


async def _fork_a_process(root: sp.Scope) -> None:
    _heading(
        "5. A fork holds running processes too. This server keeps a count in its memory, and in no file."
    )
    await root.sh(f"printf %s {shlex.quote(_COUNTER)} > ~/counter.py; mkfifo ~/ask ~/answer")
    await root.sh(f"(cd; exec {shlex.quote(sys.executable)} -I -S counter.py) &")
    say(f"   {root.name} counts {await _counts(root, 3)}")
    started = time.perf_counter()
    fork = await root.fork()
    with warnings.catch_warnings(action="ignore"):  # What they say is in the fork's log too.
        counts = await _counts(fork, 2)
    say(f"   a fork of it counts {counts}, within {(time.perf_counter() - started) * 1000:.0f} ms")
    for note in (note for commit in fork.log() for note in getattr(commit.event, "notes", ())):
        say((f"   {note} See `shepherd doctor`.", "yellow"))
    say(f"   {root.name}, which the fork has not disturbed, counts {await _counts(root, 1)}")
    await fork.discard()


def _home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shepherd", "demos")


def _kept() -> list[Path]:
    """The projects of earlier demos, oldest first."""
    found = (each for each in _home().glob("demo-*") if (each / STORE_NAME).is_dir())
    return sorted(found, key=lambda each: each.stat().st_mtime_ns)


def latest() -> Path | None:
    projects = _kept()
    return projects[-1] if projects else None


def _new_project(keep: str | None) -> Path:
    if keep:
        if os.path.lexists(keep):
            raise ShepherdError(f"{keep} exists already.", hint="Name a new directory.")
        os.makedirs(keep)
        return Path(keep)
    try:
        _home().mkdir(0o700, parents=True, exist_ok=True)
        for old in _kept()[:-_KEPT]:
            remove_tree(str(old))
        return Path(tempfile.mkdtemp(prefix="demo-", dir=_home()))
    except OSError:  # There is no home to write to.
        return Path(tempfile.mkdtemp(prefix="shepherd-demo-"))


def declare_demo(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--keep", metavar="DIR", help="build the demo's project in this new directory, and keep it"
    )
    parser.set_defaults(run=demo)
    parser.epilog = "Example: shepherd demo"


@command
async def demo(args: Namespace) -> None:
    project = _new_project(args.keep)
    for name, text in _FILES.items():
        (project / name).write_text(text)
    say("This demo's model is scripted, so it needs no key. The sandboxes, tests and forks are real.")
    async with sp.open(project, model=MODEL, store=project / STORE_NAME) as root:
        root.annotate(**{LABEL: True})
        if not await root.run(rescue, fix, "median() is wrong for an even number of values."):
            raise ShepherdError(
                "No continuation passed the tests.", hint="`shepherd doctor` checks this host."
            )
        views.show_patch((await root.diff()).patch())
        await _fork_a_process(root)
    is_found = project == latest() and not has_store()
    command = "shepherd"
    if not shutil.which("shepherd") and os.access(sys.argv[0], os.X_OK):
        command = min(sys.argv[0], os.path.relpath(sys.argv[0]), key=len)
    where = "" if is_found else f" -C {shlex.quote(str(project))}"
    say(f"\nSee its branches in a browser with `{shlex.quote(command)}{where} ui`.\n{_NEXT}")
