"""The results of evaluations, side by side."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from shepherd.errors import InvalidValue
from shepherd.presentation.overview import usage_data
from shepherd.trace.store import Store
from shepherd.viewer.outline import Json

if TYPE_CHECKING:
    from shepherd.suites.report import Report


def _report_data(report: Report) -> Json:
    examples = {
        name: {
            "mean": own.mean_reward,
            "trials": [{"branch": each.branch, "reward": each.reward} for each in own.trials],
        }
        for name, own in report.by_example().items()
    }
    return {
        "name": report.name,
        "mean": report.mean_reward,
        "interval": report.interval,
        "trials": len(report.trials),
        "errors": len(report.errors),
        "seconds": report.mean_seconds,
        "usage": usage_data(report.usage),
        "examples": examples,
    }


class Evaluations:
    def __init__(self, store: Store) -> None:
        self._store = store

    def evaluations(self, branch: str = "", left: str = "", right: str = "") -> Json:
        """Two evaluations. By default, the left is the one that `branch` is a trial of, and the right the newest."""
        from shepherd.suites.stored import stored_reports  # Only now, as the suites are slow to import.

        if not (reports := stored_reports(self._store)):
            raise InvalidValue("The store holds no evaluation.", hint="Make one with `shepherd eval`.")
        own = (name for name, each in reports.items() if any(trial.branch == branch for trial in each.trials))
        one = reports.get(left) or reports[next(own, next(iter(reports)))]
        other = reports.get(right) or next(
            (each for each in reversed(reports.values()) if each is not one), None
        )
        difference = None
        with suppress(InvalidValue):  # They have no scored example in common.
            difference = other and str(other.compare(one))
        sides = [_report_data(each) for each in (one, other) if each]
        return {"names": list(reports), "sides": sides, "difference": difference}
