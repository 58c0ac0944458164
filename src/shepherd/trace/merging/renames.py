"""Finding the files and directories that one side of a merge renamed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from shepherd.trace.merging.byproducts import Path
from shepherd.trace.storage.trees import Entry, Trees

Changes = Iterable[tuple[Path, Entry | None, Entry | None]]

_SIMILAR = 0.5
_MAX_BYTES = 8 << 20
_COMMON, _CANDIDATES = 50, 10
"""A line that more files than this have suggests none of them. Of those that are suggested, so many are compared."""
_ENOUGH = 20
"""Once so many files have moved from one directory to another, the rest of those that kept their names are not read."""
_COMPRESSED = (b".gz", b".bz2", b".xz", b".zst", b".zip")


def match(trees: Trees, gone: Mapping[Path, Entry], new: Mapping[Path, Entry]) -> dict[Path, Path]:
    """Pair deleted files with added ones: those with equal content first, then those that are half alike.

    Among those that are half alike, one that has kept its name comes before the others.
    """
    pairs: dict[Path, Path] = {}
    groups: dict[tuple[bool, bytes], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((gone, new)):
        for path, entry in files.items():
            if entry.size:
                groups[entry.is_link, entry.ref][side].append(path)
    for sources, targets in groups.values():
        named = dict(_namesakes(sources, targets)) if len(sources) * len(targets) > 1 else {}
        pairs |= named
        pairs.update(zip(_without(sources, named), _without(targets, set(named.values())), strict=False))
    lines = cache(lambda entry: Counter(_text(trees, entry).splitlines(keepends=True)))

    def likeness(source: Path, target: Path) -> float:
        small, large = sorted((gone[source].size, new[target].size))
        if small <= 0 or small < large * _SIMILAR:
            return 0
        shared = lines(gone[source]) & lines(new[target])
        return sum(len(line) * count for line, count in shared.items()) / large

    def unpaired() -> tuple[list[Path], list[Path]]:
        return _without(gone, pairs), _without(new, set(pairs.values()))

    def is_alike(source: Path, target: Path) -> bool:
        """Counting each line only once is quicker, and mostly enough."""
        old, now = (_text(trees, entry).splitlines(keepends=True) for entry in (gone[source], new[target]))
        distinct = sum(map(len, set(old).intersection(now))) / max(gone[source].size, new[target].size, 1)
        return distinct >= _SIMILAR or likeness(source, target) >= _SIMILAR

    confirmed = Counter[tuple[Path, Path]]()
    for source, target in _namesakes(*unpaired()):
        if confirmed[move := _move_of(source, target)] >= _ENOUGH or is_alike(source, target):
            pairs[source] = target
            confirmed[move] += 1
    sources, targets = unpaired()
    if not sources or not targets:
        return pairs
    holders: dict[bytes, list[Path]] = defaultdict(list)
    for source in sources:
        for line in lines(gone[source]):
            holders[line].append(source)
    scores = []
    for target in targets:
        shared = Counter[Path]()
        for line in lines(new[target]):
            if len(found := holders.get(line, ())) <= _COMMON:
                shared.update(dict.fromkeys(found, len(line)))
        scores += [
            (likeness(source, target), source, target) for source, _ in shared.most_common(_CANDIDATES)
        ]
    free = set(targets)
    for score, source, target in sorted(scores, reverse=True):
        if score >= _SIMILAR and source not in pairs and target in free:
            pairs[source] = target
            free.remove(target)
    return pairs


def _move_of(source: Path, target: Path) -> tuple[Path, Path]:
    """Two paths less the end that they share."""
    while source and source[-1:] == target[-1:]:
        source, target = source[:-1], target[:-1]
    return source, target


def _without(paths: Iterable[Path], taken: Collection[Path]) -> list[Path]:
    return [path for path in paths if path not in taken]


def _namesakes(sources: list[Path], targets: list[Path]) -> Iterator[tuple[Path, Path]]:
    """The pairs of paths that end alike, and more so than either does with any other."""
    for length in range(max(map(len, sources), default=0), 0, -1):
        endings: dict[Path, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for side, paths in enumerate((sources, targets)):
            for path in paths:
                endings[path[-length:]][side].append(path)
        found = {olds[0]: news[0] for olds, news in endings.values() if len(olds) == len(news) == 1}
        yield from found.items()
        sources, targets = _without(sources, found), _without(targets, set(found.values()))


def directories(pairs: Mapping[Path, Path], is_gone: Callable[[Path], bool]) -> dict[Path, Path]:
    """Where each directory that is gone went: to the one place that has most of its renamed files, if there is one."""
    votes: dict[Path, Counter[Path]] = defaultdict(Counter)
    for old, new in pairs.items():
        while len(old) > 1 and new:
            old, new = old[:-1], new[:-1]
            votes[old][new] += 1
            if old[-1:] != new[-1:]:
                break
    moved = {}
    for old, places in votes.items():
        (new, most), *others = places.most_common(2)
        if is_gone(old) and not (others and others[0][1] == most):
            moved[old] = new
    return moved


def carried(path: Path, moved: Mapping[Path, Path]) -> Path | None:
    """Where a path goes along with the nearest directory above it that was moved."""
    for length in range(len(path) - 1, 0, -1):
        if path[:length] in moved:
            return (*moved[path[:length]], *path[length:])
    return None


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


def _text(trees: Trees, entry: Entry) -> bytes:
    return trees.content(entry) if entry.is_file and entry.size <= _MAX_BYTES else b""
