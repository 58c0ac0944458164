"""The model policy, made safe for a weak model: it sees what the rules would do, and cannot throw work away idly."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

import shepherd as sp
from shepherd.meta.supervisor import policies
from shepherd.meta.supervisor.records import Action, Finding, Situation, WorkerSummary
from shepherd.meta.supervisor.worker import clipped

_SAID_CHARACTERS = 200
_ABOUT_SUGGESTIONS = """

`suggested` is what usually works here. Answer with that list, adding a few words of `reason`, unless you can see that
it is wrong. Leave out the workers that need no action. A handoff needs no `message`. A conflict is settled by a
handoff, and never by a discard: on the original files the worker would change the same lines again."""


@dataclass(frozen=True)
class Progress:
    turns: int
    last_said: str

    @classmethod
    def of(cls, turns: list[sp.Turn]) -> Progress:
        return cls(len(turns), clipped(turns[-1].message.content, _SAID_CHARACTERS) if turns else "")


@sp.task
async def review(situation: Situation, progress: dict[str, Progress]) -> list[Action]:
    workers = [{**asdict(each), **asdict(progress[each.name])} for each in situation.workers]
    state: dict[str, object] = {"workers": workers}
    system, suggested = policies.SYSTEM, policies.by_rules(situation)
    if situation.findings:
        state["findings"] = [
            policies.shortened(each) for each in situation.findings[: policies.MOST_FINDINGS]
        ]
        system += policies.ABOUT_FINDINGS
    if suggested:
        state["suggested"] = [_as_advice(action) for action in suggested]
        system += _ABOUT_SUGGESTIONS
    return _sparing(await policies.ask_for_actions(state, system), situation, suggested)


def _as_advice(action: Action) -> dict[str, str]:
    detail = {"message": action.message} if action.kind == "inject" else {"source": action.source or ""}
    return {"worker": action.worker, "action": action.kind, **{k: v for k, v in detail.items() if v}}


def _sparing(actions: list[Action], situation: Situation, suggested: list[Action]) -> list[Action]:
    """The model's actions, with others in the place of those that would lose work and mend nothing."""
    workers = {each.name: each for each in situation.workers}
    handed = {(action.worker, action.source) for action in actions if action.kind == "handoff"}
    kept: dict[str, Action] = {}
    for action in actions:
        about = [each for each in situation.findings if action.worker in (each.worker, each.other)]
        if action.worker not in workers:
            kept[action.worker] = action  # The supervisor reports it.
        elif about and all(each.kind == "conflict" for each in about):
            is_swap = (action.source, action.worker) in handed
            if not is_swap and _may_settle(action, workers[action.worker], about):
                # The rules' note has the conflicting lines, where a weak model's only talks of the handoff.
                notes = (each.message for each in suggested if _as_advice(each) == _as_advice(action))
                reason = action.reason or action.message
                kept[action.worker] = replace(action, message=next(notes, action.message), reason=reason)
            else:
                parties = {name for each in about for name in (each.worker, each.other)}
                kept |= {each.worker: each for each in suggested if each.worker in parties}
        elif action.kind == "discard" and not about and workers[action.worker].last_action != "inject":
            kept[action.worker] = replace(action, kind="inject", message=action.message or action.reason)
        else:
            kept[action.worker] = action
    # A worker whose files are handed on is left to finish, since a note would make it change them again.
    leaders = {action.source for action in kept.values() if action.kind == "handoff"} - {None}
    return [each for each in kept.values() if each.kind != "inject" or each.worker not in leaders]


def _may_settle(action: Action, worker: WorkerSummary, conflicts: list[Finding]) -> bool:
    """A note is tried once. A restart helps only on the files of the other side."""
    if action.kind == "inject":
        return worker.last_action != "inject"
    others = {name for each in conflicts for name in (each.worker, each.other)} - {worker.name}
    return action.kind == "handoff" and action.source in others
