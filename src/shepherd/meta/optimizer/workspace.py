"""The files on which candidates and proposers work: the project without the data, and without a history."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

import shepherd as sp
from shepherd.meta.cases import Case
from shepherd.meta.optimizer.rows import fingerprint
from shepherd.meta.scratch import scratch_fork

_DATA = " ".join(f"--include='*.{ending}'" for ending in ("json", "jsonl", "ndjson", "csv", "tsv", "txt"))
_LIST = '"$TMPDIR"/fingerprints'
_SHORTEST = 3


async def _files_with_test_data(scratch: sp.Scope, test: Iterable[Case]) -> list[str]:
    """The project's data files in which half of the test examples can be found."""
    marks = {mark[:200] for mark in map(fingerprint, test) if len(mark) >= _SHORTEST}
    if not marks:
        return []
    await scratch.write("/tmp/fingerprints", "\n".join(marks))
    found = await scratch.sh(
        f'cd "$SHEPHERD_PROJECT"; grep -rFoHZa -f {_LIST} {_DATA} . | sort -u > {_LIST}.found'
    )
    if found.timed_out:
        raise sp.ShepherdError(
            "The project is too large to search for test data.", hint="Move its data files out."
        )
    lines = (await scratch.read("/tmp/fingerprints.found")).split(b"\n")
    counts = Counter(os.fsdecode(line.partition(b"\0")[0]) for line in lines if line)
    return [os.path.normpath(path) for path, count in counts.items() if count * 2 >= len(marks)]


def in_project(scope: sp.Scope, path: str) -> str | None:
    """The path from the project's top, if it lies inside."""
    relative = os.path.relpath(os.path.realpath(os.path.join(scope.path, path)), scope.path)
    return None if relative.split("/")[0] in (".", "..") else relative


async def _readable(scope: sp.Scope, paths: Sequence[str]) -> list[str]:
    async with scratch_fork(scope) as scratch:
        tests = (f"(: < {shlex.quote(path)}) && echo {number}" for number, path in enumerate(paths))
        listed = await scratch.sh("; ".join(['cd "$SHEPHERD_PROJECT"', *tests]))
        return [paths[int(number)] for number in listed.stdout.split()]


async def create(scope: sp.Scope, name: str, test: Iterable[Case], hide: Sequence[str]) -> sp.Scope:
    """Fork the project without the test data. If any is left out, so is `.git`, whose objects may hold it too."""
    async with scratch_fork(scope) as scratch:
        hidden = [
            *(in_project(scope, path) or path for path in hide),
            *await _files_with_test_data(scratch, test),
        ]
    inside = {path for path in hidden if in_project(scope, path)}
    made = await scope.fork(name=name, without=sorted({*inside, ".git"} if inside else ()))
    if left := await _readable(made, hidden):
        await made.discard()
        raise sp.ShepherdError(
            f"{left[0]} holds test examples, and every sandbox can read it, so a proposer could too.",
            hint="Move it into the project, to a path that is not in .shepherdignore.",
        )
    return made
