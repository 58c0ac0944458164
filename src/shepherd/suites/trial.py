"""One trial, as it runs on whichever node. Labels on its branch say how far it has come, so it can be carried on."""

from __future__ import annotations

import asyncio
import time
from typing import Any, Literal

from shepherd.errors import LimitExceeded
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import Task
from shepherd.suites.example import Example
from shepherd.trace import history, reach
from shepherd.trace.messages import Usage

Agent = Task | Literal["oracle", "nop"]

READY, SPENT, ATTEMPTED, SCORED = "trial.ready", "trial.spent", "trial.attempted", "trial.scored"


async def run_trial(scope: Scope, example: Example, agent: Agent) -> None:
    labels, started = scope._session.store.annotations(scope.head), time.monotonic()
    if READY not in labels:
        await scope._branch.prepare()
        await example.setup(scope)
        scope.annotate(**{READY: scope.head.index})
    if (attempted := labels.get(ATTEMPTED)) is None:
        try:
            attempted = {
                "stopped": await _attempt(scope, example, agent, labels.get(READY, scope.head.index))
            }
        finally:
            scope.annotate(**{SPENT: _spent(scope)})
        scope.annotate(**{ATTEMPTED: attempted})
    await scope._branch.halt("verified")  # Its processes start again in the fork, and may need their ports.
    score = await example.verify(scope)
    scored: dict[str, Any] = {**attempted, "reward": score.reward, "seconds": time.monotonic() - started}
    details = {"verifier_output": score.output, **({"reward_parts": score.parts} if score.parts else {})}
    scope.annotate(reward=score.reward, **details, **{SCORED: scored})


def _spent(scope: Scope) -> Usage:
    """A meta-agent's forks count too: those that are open, and those that its commits refer to."""
    heads = [each.head for each in scope._branch.with_forks()]
    return sum((commit.usage for commit in reach.history(scope._session.store.graph, heads)), Usage())


async def _attempt(scope: Scope, example: Example, agent: Agent, ready: int) -> str | None:
    """Says which limit stopped the agent, if any."""
    if not isinstance(agent, Task):
        if agent == "oracle":
            await example.solve(scope)
        return None
    task = agent.bind(example.instruction) if takes_instruction(agent) else agent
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
        return f"It ran out of its {example.timeout:g} s."
    except LimitExceeded as error:
        return str(error).partition(". ")[0].rstrip(".") + "."
    return None


def takes_instruction(agent: Task) -> bool:
    return bool(agent.signature.parameters.keys() - agent.arguments.keys())
