"""Finding the files that one side of a merge renamed, where the other side touched them or they would be lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from shepherd.trace.merging.byproducts import Path
from shepherd.trace.storage.trees import Entry, Trees

Changes = Iterable[tuple[Path, Entry | None, Entry | None]]

_SIMILAR = 0.5
_MAX_BYTES = 8 << 20
_MAX_PAIRS = 250_000
_COMPRESSED = (b".gz", b".bz2", b".xz", b".zst", b".zip")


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


def lost(
    trees: Trees, taken: Changes, left_out: Changes, is_tracked: Callable[[Path], bool]
) -> dict[Path, Path]:
    """The files that a merge removes or replaces, and whose content went to a path that it leaves out."""
    deleted: dict[Path, Entry] = {}
    replaced: dict[Path, tuple[Entry, Entry]] = {}
    written: dict[Path, Entry] = {}
    for path, was, now in taken:
        if now and now.is_file:
            written[path] = now
        if was and was.is_file and was.size:
            if now is None:
                deleted[path] = was
            elif not is_tracked(path):  # Git still has what a tracked file held.
                replaced[path] = was, now
    if not deleted and not replaced:
        return {}
    new = {path: now for path, _, now in left_out if now and now.is_file}
    pairs = match(trees, deleted, new)
    compressed = {path[-1].rpartition(b".")[0]: path for path in new if path[-1].endswith(_COMPRESSED)}
    pairs |= {path: compressed[path[-1]] for path in deleted.keys() - pairs.keys() if path[-1] in compressed}
    copies = {entry.ref: path for path, entry in new.items()}
    for path, (was, now) in replaced.items():
        if was.ref in copies and not match(trees, {path: was}, {path: now}):
            pairs[path], deleted[path] = copies[was.ref], was
    survivors = match(trees, {path: deleted[path] for path in pairs}, written)
    return {source: target for source, target in pairs.items() if source not in survivors}


def _lines(trees: Trees, entry: Entry) -> Counter[bytes]:
    if not entry.is_file or entry.size > _MAX_BYTES:
        return Counter()
    return Counter(trees.content(entry).splitlines(keepends=True))
