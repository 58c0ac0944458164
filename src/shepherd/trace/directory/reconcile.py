"""The merges between a branch and the real directory: `apply` goes one way, and `sync` the other."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property

from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit
from shepherd.trace.directory.timeline import Apply, Node
from shepherd.trace.layout import EXCLUDED, Path, project_of, project_path
from shepherd.trace.merging.bases import Bases, Winner
from shepherd.trace.merging.diff import Diff
from shepherd.trace.merging.gitdir import GIT
from shepherd.trace.merging.merge import Merged, merge_trees, transplant
from shepherd.trace.merging.textmerge import Side
from shepherd.trace.storage.location import STORE_NAME
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store

_NEVER_WRITTEN = (GIT, STORE_NAME.encode())


class Reconciler:
    """Merges one commit with the directory, in either direction.

    `branch` is the branch that `head` was reached by, if any. With `again`, earlier applies do not count.

    The directory is taken as it is now, or as it was at the import `until`.
    """

    def __init__(
        self,
        store: Store,
        head: Commit,
        branch: Branch | None,
        *,
        again: bool = False,
        until: Commit | None = None,
    ) -> None:
        self._store = store
        self._graph, self._trees = store.graph, store.graph.trees
        self._head = head
        self._branch = branch
        self._again = again
        self.bases = Bases(store, until)

    @cached_property
    def base(self) -> Entry:
        """What the directory and the head have in common."""
        return self.bases.of_directory(self._head, again=self._again)

    @cached_property
    def applies(self) -> list[Apply]:
        """The standing applies of the branch, or of a bare commit, oldest first."""
        return list(filter(self.is_own, self.bases.timeline.standing))

    def is_own(self, apply: Apply) -> bool:
        if self._branch is None:
            return self._graph.get(apply.source) == self._head
        return apply.source in self._own_commits if apply.branch is None else apply.branch == self._branch.id

    @cached_property
    def _own_commits(self) -> set[int]:
        """The executions that were made on the branch, reverted ones included."""
        assert self._branch is not None
        first = self._graph.depth(self._branch.start) + 1
        heads = (self._head.seq, *self._store.refs.reflog(self._branch.id))
        return {seq for head in heads for seq, _ in self._graph.line(head, first, self._graph.depth(head))}

    @cached_property
    def reverted(self) -> list[Apply]:
        """The applies of commits that the branch has since gone back on."""
        head = Node(self._head.seq)
        applies = self.applies if self._branch else []
        return [each for each in applies if not self.bases.ancestry.includes(head, Node(each.source))]

    @property
    def is_in_directory(self) -> bool:
        """Whether history says already that the directory has the head."""
        tip = self.bases.timeline.nodes[-1:]
        return not self.reverted and any(
            self.bases.ancestry.includes(node, Node(self._head.seq)) for node in tip
        )

    def into_directory(self, directory: Entry, prefer: Side | None, *, ignored: bool) -> Merged:
        directory, base, conflicts = self._follow_reverts(directory, prefer, ignored=ignored)
        merged = self._write(base, directory, self._head.root, prefer, ignored=ignored)
        merged.conflicts = conflicts | merged.conflicts
        return merged

    def into_branch(self, directory: Entry, prefer: Side | None) -> tuple[Entry, Merged] | None:
        """The base and the merge. None if the directory has nothing new."""
        flipped: Side | None = prefer and ("ours" if prefer == "theirs" else "theirs")
        without_reverted, base, conflicts = self._follow_reverts(directory, flipped, ignored=True)
        ours = self._head.root
        base, theirs = (transplant(self._trees, root, ours) for root in (base, without_reverted))
        theirs = self._trees.update(theirs, {EXCLUDED: self._trees.get(directory, EXCLUDED)})
        if theirs.tree == base.tree and not conflicts:
            return None
        merged = merge_trees(self._trees, base, ours, theirs, prefer)
        merged.conflicts = conflicts | merged.conflicts
        return base, merged

    def _follow_reverts(
        self, directory: Entry, prefer: Side | None, *, ignored: bool
    ) -> tuple[Entry, Entry, dict[str, str]]:
        """The directory less the reverted work, the base for it and the head, and the conflicts on the way.

        Where one step ends at the tree that the next starts from, the two are one merge, and cannot conflict
        over lines that are first taken back and then made again.
        """
        steps: list[tuple[Entry, Entry]] = []
        for old, new in self._steps_to_head():
            if steps and project_of(self._trees, steps[-1][1]).tree == project_of(self._trees, old).tree:
                old = steps.pop()[0]
            steps.append((old, new))
        conflicts: dict[str, str] = {}
        for old, new in steps[:-1]:
            merged = self._write(old, directory, new, prefer, ignored=ignored)
            directory, conflicts = merged.root, conflicts | merged.conflicts
        return directory, steps[-1][0], conflicts

    def _steps_to_head(self) -> list[tuple[Entry, Entry]]:
        """The changes that take the reverted applies back, and then the one from the base to the head.

        Where the directory had a change before the branch's same change was applied, that is the user's, and is not
        taken back. Such a path is merged as though the reverted applies had never been made.
        """
        own = {apply: self._reverting_steps(apply) for apply in reversed(self.reverted)}
        written = {path for apply in own for path in self._written_by(apply)}
        spared = sorted(
            {path for apply, steps in own.items() for path in self._had_already(apply, *steps[0])} - written
        )
        without = frozenset(apply.node for apply in own)
        apart = (
            self.bases.tree(self.bases.timeline.nodes[-1:], [Node(self._head.seq)], without)
            if spared
            else None
        )

        def sparing(root: Entry) -> Entry:
            for path in spared:
                root = self.bases.with_path(root, path, apart or self.base)
            return root

        reverting = [(sparing(old), sparing(new)) for steps in own.values() for old, new in steps]
        return [*reverting, (sparing(self.base), self._head.root)]

    def _written_by(self, apply: Apply) -> list[str]:
        return Diff(self._trees, self._trees.root(apply.before), self._trees.root(apply.after)).paths

    def _had_already(self, apply: Apply, got: Entry, staying: Entry) -> Iterator[str]:
        """The files that reverting would change, less those that the user had moved, whose changes went elsewhere."""
        before = project_of(self._trees, self._trees.root(apply.before))
        for change in Diff(self._trees, got, staying).own:
            is_file = not any(entry and entry.is_dir for entry in (change.old, change.new))
            if is_file and (not change.old or self._trees.find(before, os.fsencode(change.path).split(b"/"))):
                yield change.path

    def _reverting_steps(self, apply: Apply) -> list[tuple[Entry, Entry]]:
        """The changes that revert an apply, from what the directory got to the part of that which stays.

        What stays is what the directory had before, and what the head still has. Where those two conflict, the
        first step brings back the directory's version, and the second meets it with the head's.
        """
        earlier = self.bases.ancestry.links(apply.node).previous
        keeping_sides = [Node(self._head.seq), *filter(None, [earlier])]

        def staying(winner: Winner | None) -> Entry:
            shared = self.bases.tree(keeping_sides, [Node(apply.source)], winner=winner)
            return as_applied(shared or self._graph.ancestor(apply.source, 0).root)

        def as_applied(root: Entry) -> Entry:
            for path in self.bases.left_out(apply.node):
                root = self.bases.with_path(root, path, self.base)
            return root

        got = as_applied(self._graph.get(apply.source).root)
        return [(got, staying("directory")), (staying(None), staying("branch"))]

    def _write(
        self, base: Entry, directory: Entry, theirs: Entry, prefer: Side | None, *, ignored: bool
    ) -> Merged:
        project = project_path(self._trees, directory)
        layout = self._graph.layout.of(self._trees, directory)
        private = [tuple(layout.locate(path) or ()) for path in self._store.location.private]

        def leave_out(path: Path, by_product: bool) -> bool:
            is_outside = path[: len(project)] != project[: len(path)]
            is_barred = path[-1].lower() in _NEVER_WRITTEN or path in private
            return is_outside or is_barred or (by_product and not ignored)

        base, theirs = (transplant(self._trees, root, directory) for root in (base, theirs))
        return merge_trees(self._trees, base, directory, theirs, prefer, leave_out, "directory")
