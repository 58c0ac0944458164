"""Dividing rows or examples into training, dev and test splits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, TypeVar

from shepherd.meta.cases import name_for
from shepherd.suites.example import SuiteError

T = TypeVar("T", bound=Any)

_SHARES = {"train": 4, "dev": 3, "test": 3}
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def _name(case: Any) -> str:
    return name_for(case) if isinstance(case, Mapping) else str(case.name)


def _origin(case: Any) -> str:
    return getattr(case, "origin", "") or f"{case!r:.80}"


def _marked(case: Any) -> str | None:
    row = case if isinstance(case, Mapping) else getattr(case, "data", {})
    if (mark := row.get("split")) in (None, ""):
        return None
    if (name := _SPELLINGS.get(str(mark).strip().casefold())) is None:
        raise SuiteError(f"{_origin(case)} has the split {mark!r}.", hint="Write train, dev or test.")
    return name


def divide(cases: Sequence[T], seed: int = 0, names: Sequence[str] = tuple(_SHARES)) -> dict[str, list[T]]:
    """Divide cases by their `split` column, or else 4 to 3 to 3 at random, whatever their order in the file."""
    splits: dict[str, list[T]] = {name: [] for name in names}
    marks = [_marked(case) for case in cases]
    if len(set(marks) - {None}) > 1:  # A file that is all one benchmark's test split is still to be divided.
        for case, mark in zip(cases, marks, strict=True):
            if mark not in splits:
                raise SuiteError(
                    f"{_origin(case)} is in none of the splits {', '.join(names)}.", hint="Give it one."
                )
            splits[mark].append(case)
        return splits
    distinct = sorted({_name(case): case for case in reversed(cases)}.values(), key=_name)
    if len(distinct) < len(names):
        raise SuiteError(
            f"{len(distinct)} examples cannot fill the splits {', '.join(names)}.", hint="Give more."
        )
    Random(seed).shuffle(distinct)
    for case in distinct:
        splits[min(names, key=lambda name: len(splits[name]) / _SHARES[name])].append(case)
    return splits
