"""One rollout, as it runs on whichever node, and its tokens as they were sampled."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import shepherd as sp
from shepherd.meta.cases import Case, described
from shepherd.meta.mishaps import NOT_ITS_FAULT, mishap_in
from shepherd.meta.transcripts import last_task

TOKEN_IDS: Final = "completion_token_ids"
_OUTAGE_SECONDS, _PAUSE_SECONDS = 300.0, 5.0
_AGAIN = "Run this again once it is mended."


@dataclass(frozen=True)
class Turn:
    step: int
    """The index of its model intent in the log."""
    prompt: list[int]
    sampled: list[int]
    logprobs: list[float]
    off_policy: bool = False
    """Whether a meta-agent wrote this reply in the policy's place. Its `logprobs` are then zeros."""


@dataclass(frozen=True)
class Rollout:
    """One run of the agent, with a `reward` or an `error` but never both. Turns before `first` are its root's."""

    head: sp.Commit
    turns: list[Turn]
    first: int = 0
    reward: float | None = None
    error: str = ""

    @property
    def generated(self) -> int:
        """How many tokens the policy wrote for it."""
        return sum(len(turn.sampled) for turn in self.turns[self.first :] if not turn.off_policy)

    @property
    def off_policy(self) -> bool:
        return any(turn.off_policy for turn in self.turns)


def turns_in(log: Sequence[sp.Commit]) -> Iterator[Turn]:
    """A reply without token ids, such as an interceptor's, is no turn: it is in the next one's prompt."""
    intents: dict[str, sp.Commit] = {}
    so_far: dict[str, list[int]] = {}
    for commit in log:
        event, info = commit.event, commit.info
        if isinstance(event, sp.events.ModelIntent):
            intents[event.at], so_far[event.at] = commit, so_far.get(event.after, [])
        elif isinstance(event, sp.events.ModelOutcome) and TOKEN_IDS in info:
            prompt = so_far[event.at][: info["prompt_offset"]] + info["new_prompt_token_ids"]
            so_far[event.at] = prompt + info[TOKEN_IDS]
            yield Turn(intents[event.at].index, prompt, info[TOKEN_IDS], info["logprobs"], "forced" in info)


@dataclass
class _Interceptor:
    """Caps the time of each command, and makes `forced` the reply to the first model call."""

    command_timeout: float
    forced: str | None

    async def __call__(self, intent: sp.events.Intent) -> sp.Rewrite | None:
        if isinstance(intent, sp.events.ShellIntent) and (intent.timeout or math.inf) > self.command_timeout:
            return sp.Rewrite(intent.replace(timeout=float(self.command_timeout)))
        if isinstance(intent, sp.events.ModelIntent) and self.forced is not None:
            settings, self.forced = {**intent.settings, "forced": self.forced}, None
            return sp.Rewrite(intent.replace(settings=settings))
        return None


async def _through_outages(scope: sp.Scope, task: sp.Task, *, resume: bool) -> None:
    """Run the task, and make a call again while its server is down, for a limited time from when it was first made."""
    outage: Exception | None = None
    stuck, deadline = scope.head, math.inf
    while True:
        running = asyncio.ensure_future(scope.resume(task) if resume else scope.run(task))
        try:
            await asyncio.wait([running], timeout=deadline - time.time() if outage else None)
            if running.done() or scope.head != stuck:
                await running
                return
        except (sp.ModelError, ConnectionError) as error:
            if getattr(error, "is_rejection", False) is not False or not _awaits_reply(scope.log()):
                raise
            outage, stuck, resume = error, scope.head, True
            deadline = stuck.time + _OUTAGE_SECONDS
        finally:
            running.cancel()
            await asyncio.wait([running])
        if time.time() + _PAUSE_SECONDS >= deadline:
            raise sp.ModelError(
                f"The policy's server stayed down for {_OUTAGE_SECONDS:g} s. {outage}", hint=_AGAIN
            )
        await asyncio.sleep(_PAUSE_SECONDS)


async def roll(
    scope: sp.Scope, case: Case, agent: sp.Task, first: int | None, forced: str | None, command_timeout: float
) -> Rollout:
    """Run and score a root. With `first`, resume a branch whose scope stands just before that turn."""
    reward, error = None, ""
    try:
        try:
            with scope.intercept(_Interceptor(command_timeout, forced), name="sampler"):
                task = case.task(agent.options(timeout=case.timeout))
                await _through_outages(scope, task, resume=first is not None)
        except sp.LimitExceeded:
            # A rollout that is out of turns or time is scored on what it did. One that is out of context is not.
            if _awaits_reply(scope.log()):
                raise
        if mishap := mishap_in(last_task(scope.log())):
            raise sp.ModelError(
                f"A rollout went on after a failure that was not its own ({mishap}).", hint=_AGAIN
            )
        score = (await case.verify(scope)).reward
        if not math.isfinite(score):
            raise ValueError(f"the verifier gave {score}")
        reward = float(score)
    except NOT_ITS_FAULT:
        raise
    except Exception as problem:
        if isinstance(problem, sp.ModelError) and not problem.is_rejection:
            raise
        error = described(problem)
    return Rollout(scope.head, list(turns_in(last_task(scope.log()))), first or 0, reward, error)


def _awaits_reply(log: Sequence[sp.Commit]) -> bool:
    kinds = (commit.event.kind for commit in reversed(log))
    return next((kind for kind in kinds if kind.startswith("model.")), "") == "model.intent"
