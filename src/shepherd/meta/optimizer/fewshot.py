"""The few-shot proposer: it needs no model, and shows a step what it was asked and said in runs that passed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import shepherd as sp
from shepherd.meta.optimizer import sites
from shepherd.meta.optimizer.evidence import Evidence
from shepherd.meta.optimizer.records import PASSING, Edit, Run
from shepherd.meta.optimizer.sites import Pairs, Site

SHOTS = 6
_TRIES = 20


def _conversations(log: Sequence[sp.Commit]) -> Iterator[tuple[str, Pairs]]:
    """The log's conversations that have no tool calls, each with the name of the task that held it."""
    tasks: dict[str, str] = {}
    first: dict[str, str] = {}  # By the position of a model call, that of its conversation's first call.
    asked: dict[str, str] = {}
    turns: dict[str, list[tuple[str, str]]] = {}
    for event in (commit.event for commit in log):
        if isinstance(event, sp.events.TaskStart):
            tasks[event.at] = event.name
        elif isinstance(event, sp.events.ModelIntent) and event.messages and not event.compaction:
            first[event.at] = first.get(event.after, event.at)
            asked[event.at] = event.messages[-1].content
        elif isinstance(event, sp.events.ModelOutcome) and event.at in first:
            reply = "" if event.error or event.message.tool_calls else event.message.content
            turns.setdefault(first[event.at], []).append((asked[event.at], reply))
    for at, pairs in turns.items():
        if all(reply.strip() for _, reply in pairs):
            innermost = max((each for each in tasks if at.startswith(each + ".")), key=len)
            yield tasks[innermost], pairs


def _demonstrations(found: Sequence[Site], log: Sequence[sp.Commit]) -> dict[Site, Pairs]:
    shown: dict[Site, Pairs] = {}
    for task, pairs in _conversations(log):
        site = sites.site_of(found, task, pairs[0][0])
        if site and (site.is_agent or len(pairs) == 1):  # A longer `ask` had to be corrected.
            shown.setdefault(site, pairs)
    return shown


def _passing(evidence: Evidence) -> list[Run]:
    """For each example its best run, if that passed. Where none did, the highest score has to do."""
    runs = [run for own in evidence.runs.values() for run in own.values() if run.score > 0 and not run.error]
    bar = min(PASSING, max((run.score for run in runs), default=0))
    return list({run.example: run for run in runs if run.score >= bar}.values())


async def few_shot(evidence: Evidence) -> Edit | None:
    parent, random, passing = evidence.best, evidence.random, _passing(evidence)
    own, found = evidence.runs[parent.number], sites.find(parent.source)
    if not found:
        raise sp.ShepherdError(
            "The few-shot proposer found no sp.ask and no docstring task in the workflow's file.",
            hint="Use another.",
        )
    failing = [name for name, run in own.items() if run.score < PASSING]
    if not passing or (not failing and (parent.dev or 0) >= PASSING):
        return None
    for _ in range(_TRIES):
        chosen = random.sample(passing, random.randint(1, min(SHOTS, len(passing))))
        shown = [_demonstrations(found, await evidence.trace(run)) for run in chosen]
        places = [site for site in found if any(site in each for each in shown)]
        if not places:
            continue
        places = places if random.random() < 0.5 else [random.choice(places)]
        keep, examples = random.random() < 0.5, {}
        for site in places:
            new = [pair for each in shown for pair in each.get(site, ())]
            old = [pair for pair in site.examples if pair not in new] if keep and not site.is_agent else []
            examples[site] = new if site.is_agent else [*old, *new][-SHOTS:]
        source, names = sites.with_examples(parent.source, examples), [run.example for run in chosen]
        fix = [name for name in failing if name not in names] or failing
        guard = [name for name in own if name not in (*failing, *names)]
        if all(source != each.source for each in evidence.candidates):
            where = ", ".join(dict.fromkeys(site.function for site in places))
            hypothesis = f"{'More' if keep else 'New'} examples help {where}: those of {', '.join(names)}."
            fix, guard = (random.sample(each, min(3, len(each))) for each in (fix, guard))
            return Edit(parent.number, source, hypothesis, tuple(fix), tuple(guard))
    return None
