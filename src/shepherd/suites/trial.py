"""One trial, as it runs on whichever node. Labels on its branch say how far it has come, so it can be carried on."""

from __future__ import annotations

import asyncio
import time
from typing import Any, Literal

from shepherd.engine.run import out_of_time
from shepherd.errors import AgentFailed, LimitExceeded, ModelError
from shepherd.meta.mishaps import mishap_in
from shepherd.runtime.scope import Scope, ref_of
from shepherd.runtime.task import Task
from shepherd.suites.example import Example, Spoilt
from shepherd.trace import history
from shepherd.trace.messages import Usage
from shepherd.trace.storage import reach

Agent = Task | Literal["oracle", "nop"]

READY, SPENT, ATTEMPTED, SCORED, SPOILT = (
    f"trial.{name}" for name in ("ready", "spent", "attempted", "scored", "spoilt")
)
CONFIG, PLACE = "trial.terms", "trial.place"
"""On a trial's first commit: a digest of all that its result depends on; and its evaluation, example and attempt."""


async def run_trial(scope: Scope, example: Example, agent: Agent) -> None:
    labels = ref_of(scope).session.store.annotations(scope.head)
    if READY not in labels:
        await ref_of(scope).branch.prepare()
        await example.setup(scope)
        scope.annotate(**{READY: scope.head.index})
    if (attempted := labels.get(ATTEMPTED)) is None:
        started = time.monotonic() - labels.get(SPENT, {}).get("seconds", 0)
        try:
            attempted = {
                "stopped": await _attempt(scope, example, agent, labels.get(READY, scope.head.index))
            }
        finally:
            scope.annotate(**{SPENT: {"usage": _spent(scope), "seconds": time.monotonic() - started}})
        scope.annotate(**{ATTEMPTED: attempted})
    await ref_of(scope).branch.halt(
        "verified"
    )  # Its processes come back in the fork, and may need their ports.
    try:
        if mishap := next(
            filter(None, (mishap_in(each.log()) for each in ref_of(scope).branch.with_forks())), None
        ):
            raise Spoilt(f"The agent went on after a failure that was not its own ({mishap}).")
        score = await example.verify(scope)
        if agent == "oracle" and score.reward < 1 and not example._excuses(score):
            raise Spoilt(
                f"The reference solution scores {score.reward:g}, so the task or its environment is broken. "
                f"The tests' output ends:\n{score.output.strip()[-600:]}"
            )
    except Spoilt:
        scope.annotate(**{SPOILT: True})
        raise
    details = {**score.details, **({"parts": score.parts} if score.parts else {})}
    scored: dict[str, Any] = {**attempted, "reward": score.reward, "details": details}
    scope.annotate(reward=score.reward, verifier_output=score.output, **{SCORED: scored})


def _spent(scope: Scope) -> Usage:
    """A meta-agent's forks count too: those that are open, and those that its commits refer to."""
    heads = [each.head for each in ref_of(scope).branch.with_forks()]
    return sum((commit.usage for commit in reach.history(ref_of(scope).session.store.graph, heads)), Usage())


async def _attempt(scope: Scope, example: Example, agent: Agent, ready: int) -> str | None:
    """Says what stopped the agent, if it did not finish."""
    if not isinstance(agent, Task):
        if agent == "oracle":
            await example.solve(scope)
        return None
    task = example.task(agent)
    begun = [end for start, end in history.tasks(scope.log()) if start.index > ready]
    limit = asyncio.timeout(example.timeout)
    try:
        async with limit:
            if not begun:
                await scope.run(task)
            elif begun[-1] is None or begun[-1].error:
                await scope.resume(task)
    except TimeoutError:
        if not limit.expired():
            raise
        if isinstance(outage := out_of_time(ref_of(scope).branch), ModelError):
            raise outage from None
        return f"It ran out of its {example.timeout:g} s."
    except LimitExceeded as error:
        return error.cause
    except AgentFailed as error:
        if not any(commit.event.kind == "model.intent" for commit in scope.log()[ready:]):
            raise  # It did not start, as when its program is missing, so there is nothing to score.
        return error.cause
    return None
