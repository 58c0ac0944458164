"""Trial merges and checks, in a scratch fork that is reverted for each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import shepherd as sp
from shepherd.meta.supervisor.records import Check, Finding

Heads = Mapping[str, sp.Commit]
"""By name, a commit of each worker that has changed something."""

_OUTPUT_CHARACTERS = 3000
_MARKED = re.compile(r"^<<<<<<< ours\r?\n(.*?)^=======\r?\n(.*?)^>>>>>>> theirs\r?$", re.M | re.S)
_FAILED = re.compile(
    r"""^(?: (?:FAILED|ERROR)\ ([^\s(].*?)(?:\ -\ .*)?  # pytest
           | (?:FAIL|ERROR):\ (\S+\ \(.+\))             # unittest
           | \s*---\ FAIL:\ (\S+).*                     # Go
           | test\ (\S+)\ \.\.\.\ FAILED                # Cargo
           | \s*not\ ok\ \d+\ (?:-\ )?(.+)              # TAP
           | \s*●\ (.+\ \u203a\ .+)                     # Jest
         )$""",
    re.M | re.X,
)


class Conflict(NamedTuple):
    regions: dict[str, int]
    """For each path that conflicts, in how many places."""
    text: str


class HeadsSnapshot(NamedTuple):
    """The heads as they stood after a step of this worker's."""

    worker: str
    heads: Heads


def _with_services(heads: Heads) -> sp.Commit | None:
    """The head with the most live processes. A merge keeps its target's, so the check sees those of this one."""
    counts = {
        head: len(memory.pids) + len(memory.others) for head in heads.values() if (memory := head.memory)
    }
    return max(counts, key=counts.__getitem__, default=None)


class Trials:
    """Merges and checks in one scratch fork. `checked` caches results by the merged trees, and may be shared."""

    def __init__(
        self,
        scratch: sp.Scope,
        base: sp.Commit,
        command: str | None,
        timeout: float,
        checked: dict[frozenset[str], Check],
    ) -> None:
        self.scratch = scratch
        self._base = base
        self._command = command
        self._timeout = timeout
        self._checked = checked

    async def conflict(self, heads: Heads) -> Conflict:
        """Merge the heads of two workers, and describe where they conflict."""
        (one, ours), (two, theirs) = heads.items()
        await self.scratch.revert(ours)
        try:
            conflicts = (await self.scratch.merge(theirs, on_conflict="mark")).conflicts
        except sp.MergeConflict as refusal:  # A worker's own merge has left conflict markers.
            return Conflict(dict.fromkeys(refusal.paths, 1), str(refusal))
        if not conflicts:
            return Conflict({}, "")
        merged, regions, parts = self.scratch.head, {}, []
        for path, why in sorted(conflicts.items()):
            text = _text(merged, path)
            lines = {text.count("\n", 0, each.start()) + 1: each for each in _MARKED.finditer(text)}
            found = [
                f"{path}:{n}\n<<<<<<< {one}\n{each[1]}=======\n{each[2]}>>>>>>> {two}"
                for n, each in lines.items()
            ]
            regions[path] = len(found) or 1
            parts += found or [f"{path}: {why}"]
        return Conflict(regions, "\n".join(parts))

    async def combine(self, heads: Heads) -> tuple[str, sp.MergeConflict] | None:
        """Merge all heads in the scratch fork. Returns the first worker whose merge conflicts, with the error."""
        serving = _with_services(heads)
        await self.scratch.revert(serving or self._base)
        for name, head in heads.items():
            try:
                await self.scratch.merge(head)
            except sp.MergeConflict as conflict:
                return name, conflict
        return None

    async def check(self, heads: Heads, *, combined: bool = False) -> Check | None:
        """Run the check on the merge of the heads. Returns None if there is no command, or if they conflict.

        `combined` says that the scratch fork holds that merge already.
        """
        key = frozenset(head.tree for head in heads.values())
        if (serving := _with_services(heads)) and serving.memory:
            key |= {serving.memory.checkpoint}
        if key in self._checked:
            return self._checked[key]
        if self._command is None:
            return None
        if not combined and await self.combine(heads) is not None:
            return None
        done = await self.scratch.sh(f'cd "$SHEPHERD_PROJECT"\n{self._command}', timeout=self._timeout)
        output = done.stdout + done.stderr
        if done.timed_out:
            output += f"[timed out after {self._timeout:g} s]"
        failures = sorted({"".join(groups) for groups in _FAILED.findall(output)}) if done.exit_code else []
        return self._checked.setdefault(key, Check(done.exit_code, output[-_OUTPUT_CHARACTERS:], failures))

    async def _regressed(self, heads: Heads) -> Check | None:
        """The check of the heads' merge, if it has failures that no head has alone. Only those are listed."""
        merged = await self.check(heads) if len(heads) > 1 else None
        if merged is None or merged.passed:
            return None
        new = set(merged.failures)
        for name, head in heads.items():
            alone = await self.check({name: head})
            if alone is None or alone.passed:
                continue
            new -= set(alone.failures)
            if not alone.failures or not new:
                return None
        return Check(merged.exit_code, merged.output, sorted(new))

    async def regression(self, snapshots: Sequence[HeadsSnapshot]) -> Finding | None:
        """If the last snapshot has a regression, bisect for the step that caused it, and find the other worker."""
        if not snapshots or (check := await self._regressed(snapshots[-1].heads)) is None:
            return None
        low, high = -1, len(snapshots) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if earlier := await self._regressed(snapshots[middle].heads):
                high, check = middle, earlier
            else:
                low = middle
        worker, heads = snapshots[high]
        worker = worker if worker in heads else list(heads)[-1]
        others = [name for name in heads if name != worker]
        other = others[0]
        if len(others) > 1:
            for name in others:
                if await self._regressed({each: heads[each] for each in (name, worker)}):
                    other = name
                    break
        step, theirs = heads[worker], heads[other].id
        return Finding(
            "regression", worker, step.index, step.id, check.output, other, theirs, tests=check.failures
        )


def _text(commit: sp.Commit, path: str) -> str:
    try:
        return commit.read(path).decode(errors="replace")
    except sp.ShepherdError:  # It is a directory or a link.
        return ""
