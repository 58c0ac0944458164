"""One run of a wrapped agent's program, from its start to its exit."""

from __future__ import annotations

import asyncio
import sys
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from shepherd.engine import failures
from shepherd.engine.run import Step
from shepherd.errors import ModelError
from shepherd.runtime.wrapped import ways
from shepherd.runtime.wrapped.console import AgentConsole, recorded_input
from shepherd.runtime.wrapped.recorded import RecordedCalls
from shepherd.runtime.wrapped.recorder import Recorder
from shepherd.runtime.wrapped.setup import launch
from shepherd.runtime.wrapped.setup.clients import client_of
from shepherd.runtime.wrapped.ways import Way
from shepherd.sandbox import hostview
from shepherd.sandbox.protocol import Finished, Job, NotResumed
from shepherd.trace.commits import State
from shepherd.trace.events import Printed, WrapIntent, WrapOutcome
from shepherd.trace.position import Position
from shepherd.workspace.branch import LiveBranch

_QUIT = (0, 130)
"""The statuses of an agent that its user has ended."""


async def run_agent(task: str, reopening: bool, step: Step[WrapIntent]) -> None:
    """The act of a wrap intent. If the log holds calls of the agent, it carries on from those."""
    branch, script, position = step.branch, step.intent.command, Position(step.at)
    warn = branch.session.observer.warn

    def read_record() -> RecordedCalls:
        return RecordedCalls(branch.log()[position.step :], position.parent, warn)

    async with branch.files:
        recorded = read_record()
        branch.policy.check_requirements(recorded.requires)
        if not recorded.count:
            await _run(step, recorded, await ways.afresh(branch, script), task, reopening)
            return
        try:
            way = ways.from_image(branch, script, recorded, reopening=reopening)
            await _run(step, recorded, way, task, reopening)
            return
        except NotResumed as error:
            why = str(error)
        try:
            way = await ways.from_session_file(branch, script, recorded := read_record(), why)
            warn(way.note)
            await _run(step, recorded, way, task, reopening)
            return
        except NotResumed as error:
            why = str(error)
        recorded = read_record()
        way = await ways.by_catching_up(branch, script, recorded, why)
        if branch.session.settings["processes"] == "keep":
            warn(way.note)
        if branch.session.settings["network"] and not sys.platform.startswith("linux"):
            warn("Only Linux can keep those commands off the network.")
        await _run(step, recorded, way, task, reopening)


async def _run(step: Step[WrapIntent], recorded: RecordedCalls, way: Way, task: str, reopening: bool) -> None:
    branch, words = step.branch, ways.words_of(step.intent.command)
    warn = branch.session.observer.warn
    arrivals = [(each.number, each.arrival) for each in recorded.exchanges if each.arrival]
    console = AgentConsole(branch, arrivals[-1][1] if arrivals else None)
    if way.catches_up:
        console.repeat((number, recorded_input(commit)) for number, commit in arrivals)
    async with aclosing(Recorder(step, recorded, console, way, task, reopening=reopening)) as recorder:
        job = Job(
            way.script,
            None,
            stdin=None if console.needs_pipe else b"",
            console=console,
            service=recorder,
            block_egress=way.catches_up,
            expose=launch.exposed(branch, words),
            resume=way.is_restored,
        )
        done = await _execute(branch, job, way.state, recorder)
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if recorder.splice is None and done.exit_code not in _QUIT:
        raise NotResumed(
            f"it has no image, and could not resume from its session file ({last or done.exit_code})"
        )
    if recorder.splice is None or not recorded.reached.is_set():
        raise recorded.divergence(None, f"it ended with status {done.exit_code}. {last}".strip())
    if not recorder.count:
        warn(_no_calls_warning(branch, words, job, done.exit_code))
    if done.skipped:
        warn(f"Not kept: {', '.join(done.skipped)}")
    state = replace(done.state, shell=replace(branch.head.shell, processes=done.state.shell.processes))
    if done.exit_code and recorder.problem:
        error = ModelError(
            f"The agent ended with status {done.exit_code} after a failed call: {recorder.problem}"
        )
        vars(error)["exit_code"] = done.exit_code
        raise error
    outcome = WrapOutcome(done.exit_code, **Printed.fields(done.stdout, done.stderr))
    recorder.conclude(outcome, state if recorder.is_live else None)


async def _execute(branch: LiveBranch, job: Job, start: State, recorder: Recorder) -> Finished:
    branch.files.refusal = (
        f"A wrapped agent has the files of {branch.name} to itself. Fork it, or wait for its end."
    )
    running = asyncio.create_task(branch.execute(job, on=start))
    try:
        ends: list[asyncio.Future[Any]] = [running, recorder.gateway.failure]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if recorder.gateway.failure.done():
            raise failures.interrupting(recorder.gateway.failure.result())
        return running.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        branch.files.refusal = ""


def _no_calls_warning(branch: LiveBranch, words: list[str], job: Job, exit_code: int) -> str:
    """A warning for an agent that made no call, with the likely cause."""
    outside = hostview.unseen(branch.store.graph.layout, words)
    outside = [path for path in outside if not path.startswith(job.expose)]
    if branch.first.other_seq is not None and exit_code in (126, 127):
        cause = "Its program was not found. In an image, the agent has to be installed in the image."
    elif outside and exit_code:
        cause = f"The sandbox cannot see {outside[0]}. Put it in the project, or its directory in SHEPHERD_EXPOSE."
    elif exit_code in (126, 127):
        cause = "Its program was not found. Put its directory on PATH, or in SHEPHERD_EXPOSE."
    elif client_of(words):
        cause = "It ended before it had a prompt to send, or failed first; see its output."
    elif exit_code:
        cause = (
            "It failed first; see its output. It has none of your other variables or settings: pass them with --env. "
            "If it failed to connect, it ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL: point it at those."
        )
    else:
        cause = (
            "It may ignore OPENAI_BASE_URL and ANTHROPIC_BASE_URL, or have a base URL or a provider of its own in "
            "its settings. Point it at one of those two variables."
        )
    return f"The agent made no model call through the gateway. {cause}"
