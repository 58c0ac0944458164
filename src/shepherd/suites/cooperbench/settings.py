"""The four ways to have a pair of features done, each ending in the patches that are submitted."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field
from typing import Literal

from shepherd import _api as sp
from shepherd.meta import Policy, supervise
from shepherd.suites.example import instructed

Setting = Literal["solo", "parallel", "coop", "supervised"]

_SOLO = "Implement both of these features in the repository.\n\n# Feature 1\n\n{}\n\n# Feature 2\n\n{}"
_ONE_OF_TWO = (
    "Implement this feature in the repository. Another engineer is implementing a different one at the same time, on "
    "another copy, and your changes will be merged with theirs.{}\n\n{}"
)
_MESSAGES = " Use send_message to agree with them on who changes what, so that the merge is clean."
_BINARY = re.compile(r"^diff --git .*\n(?:(?:new|old|deleted) .*\n)*Binary files .* differ\n", re.M)


@dataclass(frozen=True)
class Submission:
    patches: list[str]
    """One patch for both features, or one for each."""
    actions: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    outage: str | None = None
    """Why a supervised worker was cut off through no fault of its own, if one was."""


def patch_of(head: sp.Commit, base: sp.Commit) -> str:
    """The patch from `base` to `head`, without binary files, which would keep all the rest from applying."""
    return _BINARY.sub("", head.diff(base).patch())


async def _work(scope: sp.Scope, task: sp.Task) -> None:
    """Run an agent. If it reaches a limit, what it has done so far is submitted."""
    try:
        await scope.run(task)
    except sp.LimitExceeded:
        return


@sp.task
async def submit(patches: list[str]) -> Submission:
    return Submission(patches)


@sp.task
async def do_pair(
    agent: sp.Task, features: list[str], setting: Setting, policy: Policy, check: str | None
) -> Submission:
    here = sp.current()
    base = here.head
    if setting == "solo":
        await _work(fork := await here.fork(name="solo-*"), instructed(agent, _SOLO.format(*features)))
        await here.merge(fork)
        return Submission([patch_of(fork.head, base)])
    tasks = [
        instructed(agent, _ONE_OF_TWO.format(_MESSAGES * (setting == "coop"), text)) for text in features
    ]
    if setting == "supervised":
        return await _supervised(tasks, policy, check)
    forks = [await here.fork(name=f"agent{number}-*") for number in (1, 2)]
    working = {0, 1}

    async def peer(own: int) -> None:
        @sp.tool(tier="reversible")
        async def send_message(text: str) -> str:
            """Send a message to the other engineer. Any answer arrives as a later message; do not wait for it."""
            if 1 - own not in working:
                return "The other engineer has finished."
            await forks[1 - own].inject(f"A message from the other engineer:\n{text}")
            return "Sent."

        tools = [*(tasks[own].settings.get("tools") or ()), send_message]
        await _work(forks[own], tasks[own].options(tools=tools) if setting == "coop" else tasks[own])
        working.discard(own)

    await asyncio.gather(peer(0), peer(1))
    return Submission([patch_of(fork.head, base) for fork in forks])


async def _supervised(tasks: list[sp.Task], policy: Policy, check: str | None) -> Submission:
    """Work that the supervisor could combine is what both submit. Otherwise each submits its own."""
    here = sp.current()
    base = here.head
    report = await supervise(here, {"agent1": tasks[0], "agent2": tasks[1]}, policy=policy, check=check)
    workers = report.workers.values()
    errors = [each.error for each in workers if each.error]
    if errors or not (report.merged or report.unmerged):
        heads = [await _head(each.branch) for each in workers]
    else:
        heads = [await _head(report.unmerged) if report.unmerged else here.head] * 2
    outage = next((each.error for each in workers if each.error_type not in (None, "LimitExceeded")), None)
    kinds: list[str] = [action.kind for action in report.actions]
    return Submission([patch_of(head, base) for head in heads], kinds, report.problems, outage)


async def _head(branch: str) -> sp.Commit:
    fork = await sp.current().fork(branch)
    head = fork.head
    await fork.discard()
    return head
