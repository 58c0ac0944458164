"""The evaluations that a store holds, read back from the labels of their trials."""

from __future__ import annotations

import msgspec

from shepherd.suites.report import Report, Trial
from shepherd.suites.trial import CONFIG, PLACE, SCORED, SPENT
from shepherd.trace.messages import Usage
from shepherd.trace.store import Store


def _place_in_name(branch: str) -> tuple[str, str, int]:
    """Release 0.1.0 gave a trial no label for its place, but named its branch EVALUATION/EXAMPLE/ATTEMPT."""
    evaluation, _, rest = branch.partition("/")
    example, _, attempt = rest.rpartition("/")
    return evaluation, example, int(attempt.partition(".")[0])


def stored_reports(store: Store) -> dict[str, Report]:
    """By name. Of the tries at one attempt, the latest counts."""
    trials: dict[str, dict[tuple[str, int], Trial]] = {}
    for branch in store.refs.all():
        first = store.graph.annotations(branch.start)
        if CONFIG not in first or "from" in branch.settings:  # A fork of a trial is no trial.
            continue
        evaluation, example, attempt = first.get(PLACE) or _place_in_name(branch.name)
        labels = store.graph.annotations(branch.head)
        if SCORED not in labels:
            labels = store.annotations(branch.name)
        spent = labels.get(SPENT, {})
        trials.setdefault(evaluation, {})[example, attempt] = Trial(
            example,
            attempt,
            branch.name,
            usage=msgspec.convert(spent.get("usage", {}), Usage),
            seconds=spent.get("seconds", 0),
            **labels.get(SCORED, {"error": "It has no score."}),
        )
    return {name: Report(name, [own[key] for key in sorted(own)]) for name, own in trials.items()}
