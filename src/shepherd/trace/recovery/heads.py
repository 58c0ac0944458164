"""Giving every branch a whole head again, and a name to what would otherwise be lost."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count

from msgspec import Struct

from shepherd.errors import StoreCorrupt
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.events import Copied, Imported
from shepherd.trace.exchange.verify import Verifier
from shepherd.trace.store import Store

_TIPS = """
SELECT seq FROM executions EXCEPT SELECT parent FROM executions EXCEPT SELECT head FROM branches
EXCEPT SELECT head FROM former_heads EXCEPT SELECT seq FROM images ORDER BY seq"""
_MAX_STEM = 180


class BranchRepair(Struct):
    """What became of a damaged branch."""

    branch: str
    step: int | None = None
    """The step to which the branch went back, or None if the branch is lost."""
    former_step: int | None = None
    """The step at which the branch was, if that is known."""
    files_in: str | None = None
    """The new branch that holds its latest whole files, if it lost those with its steps."""
    files_step: int | None = None


class HeadRepairer:
    """`damaged` are the executions that have a row, but are not whole."""

    def __init__(self, store: Store, damaged: Collection[int]) -> None:
        self._store = store
        self._graph = store.graph
        self._verifier = Verifier(store.graph)
        rows = store.graph.database.rows("SELECT seq, parent FROM executions")
        self._parents: dict[int, int | None] = dict(rows)
        self._whole = self._parents.keys() - set(damaged)

    def name_tips(self) -> list[str]:
        """Make a branch of each line that no branch leads to, and that was not reverted or discarded."""
        tips = [seq for (seq,) in self._graph.database.rows(_TIPS)]
        return [self._create(f"recovered-{seq}", seq, start=min(self._line(seq))) for seq in tips]

    def _line(self, head: int) -> Iterator[int]:
        """The head and its first parents, as far as they have rows."""
        seq: int | None = head
        while seq is not None and seq in self._parents:
            yield seq
            parent = self._parents[seq]
            seq = parent if parent is not None and parent < seq else None

    def mend(self) -> list[BranchRepair]:
        repairs = []
        for branch in self._store.refs.all():
            if branch.head not in self._whole:
                repairs.append(self._move_back(branch))
            elif branch.start not in self._whole:  # It was reverted to another line.
                self._set_start(branch.id, min(self._line(branch.head)))
        return repairs

    def _move_back(self, branch: Branch) -> BranchRepair:
        line = list(self._line(branch.head))
        last = next((seq for seq in (*line, *self._line(branch.start)) if seq in self._whole), None)
        kept = None if last is None else self._graph.get(last)
        repair = BranchRepair(
            branch.name, kept.index if kept else None, self._graph.depth(line[0]) if line else None
        )
        self._store.refs.move(branch.id, last)
        if last is not None and branch.start not in self._whole:
            self._set_start(branch.id, last)
        for seq in line:
            if seq in self._whole:
                break
            if state := self._whole_state(seq):
                if kept is None or state.tree.hex() != kept.tree:
                    repair.files_in = self._keep_files(branch, kept, state)
                    repair.files_step = self._graph.depth(seq)
                break
        return repair

    def _whole_state(self, seq: int) -> State | None:
        """The state of a damaged execution, if its files are whole."""
        snapshot, shell = next(self._graph.snapshots(seq)), ShellState()
        with suppress(StoreCorrupt, ValueError):
            shell = self._graph.get(seq).shell
        try:
            return State(snapshot, self._verifier.snapshot(snapshot), shell)
        except StoreCorrupt:
            return None

    def _keep_files(self, branch: Branch, kept: Commit | None, state: State) -> str:
        """Put the files on a new branch, a step after what is left of the old, so that `diff` and `apply` see them."""
        commit = self._graph.append(kept, Copied(".") if kept else Imported(), state)
        start = branch.start if branch.start in self._whole else (kept or commit).seq
        return self._create(f"{branch.name[:_MAX_STEM]}-recovered", commit.seq, start)

    def _create(self, stem: str, head: int, start: int) -> str:
        refs = self._store.refs
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        branch = refs.create(next(name for name in names if not refs.get(name)), stem, head, {})
        refs.unlock(branch.id)
        self._set_start(branch.id, start)
        return branch.name

    def _set_start(self, id: int, start: int) -> None:
        with self._graph.database.transaction() as db:
            db.execute("UPDATE branches SET start = ? WHERE id = ?", (start, id))
