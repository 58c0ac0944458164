"""Sets of addresses, as sorted lists of a start and an end."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from shepherd.sandbox.checkpoint.records import Ranges


def union(ranges: Iterable[Sequence[int]]) -> Ranges:
    merged: Ranges = []
    for start, end in sorted(map(tuple, ranges)):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def subtract(ranges: Ranges, removed: Ranges) -> Ranges:
    left: Ranges = []
    index = 0
    for start, end in ranges:
        while index < len(removed) and removed[index][0] < end:
            gap_start, gap_end = removed[index]
            if gap_start > start:
                left.append([start, gap_start])
            start = max(start, gap_end)
            if gap_end > end:
                break
            index += 1
        if start < end:
            left.append([start, end])
    return left


def size(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def pieces(ranges: Ranges, most: int) -> Ranges:
    """The same addresses, with no range longer than `most`."""
    return [[at, min(at + most, end)] for start, end in ranges for at in range(start, end, most)]


def batches(ranges: Ranges, most: int) -> list[Ranges]:
    """The same addresses, in groups that each hold no more than `most`."""
    groups: list[Ranges] = []
    room = 0
    for start, end in pieces(ranges, most):
        if end - start > room:
            groups.append([])
            room = most
        groups[-1].append([start, end])
        room -= end - start
    return groups
