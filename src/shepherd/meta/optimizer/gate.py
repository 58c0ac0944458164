"""Whether an edit did what it said, on the examples that it named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random

from shepherd.meta.optimizer.records import PASSING, Run

FEWEST, MOST = 4, 8
_TOLERANCE = 0.02


def named_sets(
    fix: Sequence[str], guard: Sequence[str], scores: Mapping[str, float], random: Random
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The examples to fix and to guard. If the edit named too few, more are chosen by the parent's `scores`."""
    others = random.sample(list(scores), len(scores))
    fix = list(dict.fromkeys(fix or [n for n in others if scores[n] < PASSING and n not in guard][:3]))
    fix = fix[: MOST - min(len(set(guard) - set(fix)), MOST // 2)]
    guard = [name for name in dict.fromkeys(guard) if name not in fix][: MOST - len(fix)]
    spare = sorted((name for name in others if name not in (*fix, *guard)), key=lambda name: -scores[name])
    needs_a_guard = not guard and len(fix) < MOST
    wanted = max(FEWEST - len(fix) - len(guard), 1 if needs_a_guard else 0)
    return tuple(fix), (*guard, *spare[:wanted])


def aimed(
    fix: tuple[str, ...], guard: tuple[str, ...], scores: Mapping[str, float]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The two sets, so that there is something to fix exactly if the parent fails something."""
    if min(scores.values()) >= PASSING:
        return (), (*fix, *guard)
    fix = fix or tuple(name for name in guard if scores[name] < PASSING)
    return fix, tuple(name for name in guard if name not in fix)


def harmless_gain(before: Mapping[str, Run], after: Mapping[str, Run]) -> float:
    """How much the total rose, or 0 if an example fell."""
    return (
        0.0 if objection((), before, after) else sum(after[n].score - run.score for n, run in before.items())
    )


def objection(fix: Sequence[str], before: Mapping[str, Run], after: Mapping[str, Run]) -> str:
    """Why the edit does not pass, or nothing. An example that the parent passes already can only be guarded.

    With no `fix` set, the training split has nothing left to mend, and an edit that does no harm is left to dev.
    """
    has_aim = bool(fix)
    change = {name: after[name].score - run.score for name, run in before.items()}
    fix = [name for name in fix if before[name].score < PASSING or change[name] > 0]
    if harmed := [name for name in change if name not in fix and change[name] < -_TOLERANCE - 1e-9]:
        first = harmed[0]
        return f"The guard example {first} fell from {before[first].score:g} to {after[first].score:g}."
    if sum(change.values()) < -1e-9:
        return f"The total fell by {-sum(change.values()):g}."
    if has_aim and not fix:
        return "The parent passes the whole fix set already."
    if (improved := sum(change[name] > 0 for name in fix)) * 3 < len(fix) * 2:
        return f"Only {improved} of the {len(fix)} examples to fix improved."
    return ""
