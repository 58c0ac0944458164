"""Finding the files that one side of a merge renamed, where that matters because the other side touched them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from shepherd.trace.byproducts import Path
from shepherd.trace.trees import Entry, Trees

_SIMILAR = 0.5
_MAX_BYTES = 8 << 20
_MAX_PAIRS = 250_000


def match(trees: Trees, gone: Mapping[Path, Entry], new: Mapping[Path, Entry]) -> dict[Path, Path]:
    """Pair deleted files with added ones: those with equal content first, then those that are half alike."""
    pairs: dict[Path, Path] = {}
    free = {path: entry for path, entry in new.items() if entry.size}
    by_content: dict[tuple[bool, bytes], list[Path]] = {}
    for path, entry in free.items():
        by_content.setdefault((entry.is_link, entry.ref), []).append(path)
    for path, entry in gone.items():
        if same := by_content.get((entry.is_link, entry.ref)):
            pairs[path] = min(same, key=lambda candidate: candidate[-1] != path[-1])
            same.remove(pairs[path])
            del free[pairs[path]]
    left = {path: entry for path, entry in gone.items() if path not in pairs}
    if not left or len(left) * len(free) > _MAX_PAIRS:
        return pairs
    sources, scores = {path: _lines(trees, entry) for path, entry in left.items()}, []
    for target, entry in free.items():
        near = [path for path in left if _SIMILAR <= left[path].size / entry.size <= 1 / _SIMILAR]
        lines = _lines(trees, entry) if near else Counter()
        for path in near:
            shared = sum(len(line) * count for line, count in (sources[path] & lines).items())
            scores.append((shared / max(left[path].size, entry.size), path, target))
    for score, path, target in sorted(scores, reverse=True):
        if score >= _SIMILAR and path not in pairs and target in free:
            pairs[path] = target
            del free[target]
    return pairs


def _lines(trees: Trees, entry: Entry) -> Counter[bytes]:
    if not entry.is_file or entry.size > _MAX_BYTES:
        return Counter()
    return Counter(trees.content(entry).splitlines(keepends=True))
