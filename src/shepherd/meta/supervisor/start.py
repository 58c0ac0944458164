"""`supervise`: checking what it is given, and starting the supervisor's task or carrying it on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import shepherd as sp
from shepherd.meta.supervisor.loop import Terms, supervisor
from shepherd.meta.supervisor.policies import Policy, chosen_policy
from shepherd.meta.supervisor.records import SupervisionReport
from shepherd.meta.validation import check_command, close_if_coroutine, key_of


def _check_workers(workers: Any) -> None:
    if not isinstance(workers, Mapping) or len(workers) < 2:
        raise sp.InvalidValue(
            "Supervising takes two or more workers.", hint='Give them as in {"a": task.bind(...), "b": ...}.'
        )
    for name, task in workers.items():
        if not isinstance(name, str) or not name.strip() or not isinstance(task, sp.Task):
            close_if_coroutine(task)
            raise sp.InvalidValue(
                f"The worker {name!r} needs a name and a task.", hint="Write NAME: task.bind(...)."
            )


def _is_inside_task() -> bool:
    try:
        sp.current()
    except sp.ShepherdError:
        return False
    return True


def _unfinished(scope: sp.Scope, key: str) -> bool:
    """Whether the branch's last task is this same supervision, cut short."""
    if _is_inside_task():  # The enclosing task resumes it by its own replay.
        return False
    for commit in reversed(scope.log()):
        event = commit.event
        if "." not in event.at and event.kind in ("task.start", "task.end", "detach"):
            return isinstance(event, sp.events.TaskStart) and event.args.get("key") == key
    return False


async def supervise(
    scope: sp.Scope,
    workers: Mapping[str, sp.Task],
    *,
    model: str | sp.Model | None = None,
    check: str | None = None,
    policy: Policy | sp.Task | str | None = None,
    check_timeout: float = 600,
    stall: float = 900,
    max_restarts: int | None = None,
    max_calls: int = 500,
    max_cost: float | None = None,
) -> SupervisionReport:
    """Run each worker in a fork of its own, and merge their work into `scope` if it combines and passes `check`.

    `model` is the supervisor's; workers use the scope's. `max_calls` and `max_cost` bound the supervisor's own
    spending. If the same supervision was cut short on this branch, it is carried on.
    """
    _check_workers(workers)
    if check is not None:
        check_command(check)
    restarts = len(workers) + 2 if max_restarts is None else max_restarts
    limits = {
        "check_timeout": check_timeout,
        "stall": stall,
        "max_calls": max_calls,
        "max_restarts": restarts + 1,
    }
    for name, value in limits.items():
        if not (isinstance(value, int | float) and 0 < value < float("inf")):
            raise sp.InvalidValue(f"{name} is out of range.", hint="Give a positive number.")
    terms = Terms(check, float(check_timeout), float(stall), restarts, max_calls, max_cost)
    named = [(name, task.name, task.arguments) for name, task in workers.items()]
    key = key_of((named, terms, policy))[:16]
    task = supervisor.bind(dict(workers), chosen_policy(policy, model), terms, key)
    report: SupervisionReport = await (scope.resume(task) if _unfinished(scope, key) else scope.run(task))
    return report
