"""The tree to merge against, for two branches, or for a branch and the real directory.

Ancestry alone overstates what two sides share, in two ways: a merge or apply may have left paths out, and an
apply may have been undone. A base that held such changes would make their absence look like a deletion.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from shepherd.trace import codec
from shepherd.trace.commits import Commit
from shepherd.trace.directory.timeline import Apply, Node, Timeline
from shepherd.trace.layout import Path, is_within, project_path, work_tree_path
from shepherd.trace.merging.ancestry import Ancestry, MergeBases
from shepherd.trace.merging.merge import merge_trees, transplant
from shepherd.trace.merging.textmerge import Side
from shepherd.trace.storage.trees import EMPTY, Entry
from shepherd.trace.store import Store

Nodes = frozenset[Node]
Winner = Literal["directory", "branch"]


class Base(NamedTuple):
    root: Entry
    is_graft: bool = False
    """Whether the two histories have no true base, so that theirs is taken from its start or the last such merge."""
    brings_directory: bool = False
    """Whether theirs may hold changes of the user's that ours lacks: later ones, or some that were left out."""


class Bases:
    def __init__(self, store: Store, until: Commit | None = None) -> None:
        self._graph, self._trees = store.graph, store.graph.trees
        self.timeline = Timeline(store, until)
        self.ancestry = Ancestry(store.graph, self.timeline)
        self.left_out = cache(self._load_left_out)

    def of_branches(self, ours: Commit, theirs: Commit) -> Base | None:
        """The base for merging two branches, or None if ours includes theirs already."""
        left, right = [Node(ours.seq)], [Node(theirs.seq)]
        merge_bases = self.ancestry.meet(left, right)
        one_sided = merge_bases.only_left | merge_bases.only_right
        has_omissions = bool(self._omissions(merge_bases))
        if all(self.ancestry.links(node, directory=False).previous for node in one_sided):
            if merge_bases.bases == right:
                return None
            return Base(self.tree(left, right) or EMPTY, brings_directory=has_omissions)
        # The two began with different imports. What lies around the project is then no part of the directory's history.
        own = self.ancestry.meet(left, right, directory=False, grafts=True).bases
        if own == right:
            return None
        around = self._merged(own, frozenset()) if own else self._graph.ancestor(theirs.seq, 0).root
        if (shared := self.tree(left, right)) is None:
            return Base(around, is_graft=True)
        is_later = any(node in self.ancestry.directory for node in merge_bases.only_right)
        return Base(transplant(self._trees, shared, around), brings_directory=is_later or has_omissions)

    def of_directory(self, head: Commit, *, again: bool = False) -> Entry:
        """The base for merging a commit with the directory. With `again`, as though nothing had been applied."""
        applies = frozenset(each.node for each in self.timeline.applies) if again else frozenset()
        root = self.tree(self.timeline.nodes[-1:], [Node(head.seq)], applies)
        if root is None:
            return self._graph.ancestor(head.seq, 0).root
        if again:  # The branch may have seen its own work come back, in a sync.
            unseen = self.ancestry.meet(self.timeline.nodes[-1:], [Node(head.seq)], without=applies).only_left
            for each in reversed(self.timeline.standing):
                if each.node not in unseen and self._is_own_work([Node(head.seq)], each):
                    root = self._without_apply(root, each)
        return root

    def tree(
        self,
        left: Sequence[Node],
        right: Sequence[Node],
        without: Nodes = frozenset(),
        winner: Winner | None = None,
    ) -> Entry | None:
        """The tree that both sides share, or None if they have no common ancestor.

        Where several merge bases conflict, the tree holds conflict markers, or else the version of `winner`.
        """

        @cache
        def meet(without: Nodes) -> tuple[MergeBases, Entry | None]:
            merge_bases = self.ancestry.meet(left, right, without=without)
            return merge_bases, self._merged(
                merge_bases.bases, without, winner
            ) if merge_bases.bases else None

        merge_bases, root = meet(without)
        if root is None:
            return None
        for path in sorted({path for paths in self._omissions(merge_bases).values() for path in paths}):
            dropped = without
            while more := self._omitting(meet(dropped)[0], path) - dropped:
                dropped |= more
            earlier = meet(dropped)[1] or self._graph.ancestor(right[0].seq, 0).root
            root = self.with_path(root, path, earlier)
        for each in self._undone_on_one_side(merge_bases, left, right):
            root = self._without_apply(root, each)
        return root

    def with_path(self, root: Entry, path: str, donor: Entry) -> Entry:
        """`root`, with what `donor` has at a path that starts at the project."""
        target, source = self._locate(root, path), self._locate(donor, path)
        entry = source and self._trees.find(donor, source)
        if target is None or self._trees.find(root, target) == entry:
            return root
        return self._trees.put(root, target, entry or None, None)

    def _locate(self, root: Entry, path: str) -> Path | None:
        way = os.path.normpath(os.path.join(*project_path(self._trees, root), os.fsencode(path)))
        parts, top = tuple(way.split(b"/")), work_tree_path(self._trees, root)
        return parts if parts[: len(top)] == top and parts != top else None

    def _merged(self, bases: list[Node], without: Nodes, winner: Winner | None = None) -> Entry:
        """Where histories cross, the base is itself a merge, of their several merge bases."""
        root = self._graph.get(bases[0].seq).root
        for count, node in enumerate(bases[1:], 1):
            below = self.tree(bases[:count], [node], without) or EMPTY
            wins = (node in self.ancestry.directory) == (winner == "directory")
            prefer: Side | None = winner and ("theirs" if wins else "ours")
            theirs = self._graph.get(node.seq).root
            root = merge_trees(self._trees, below, root, theirs, prefer, target="base").root
        return root

    def _omissions(self, merge_bases: MergeBases) -> dict[Node, list[str]]:
        """The paths left out by each merge and apply that only one side includes."""
        found = {node: self.left_out(node) for node in merge_bases.only_left | merge_bases.only_right}
        return {node: paths for node, paths in found.items() if paths}

    def _omitting(self, merge_bases: MergeBases, path: str) -> Nodes:
        omissions = self._omissions(merge_bases).items()
        return frozenset(node for node, paths in omissions if any(is_within(path, each) for each in paths))

    def _load_left_out(self, node: Node) -> list[str]:
        if not node.apply:
            return list(self.ancestry.links(node, directory=False).info.get("left_out", ()))
        row = next((each for each in self.timeline.standing if each.node == node), None)
        if row is None or row.left_out is not None:
            return codec.decode(row.left_out) if row and row.left_out else []
        after = self._trees.root(row.after)
        source = transplant(self._trees, self._graph.get(row.source).root, after)
        merged = merge_trees(
            self._trees, after, after, source, None, lambda _, by_product: by_product, "base"
        )
        return merged.kept

    def _undone_on_one_side(
        self, merge_bases: MergeBases, left: Sequence[Node], right: Sequence[Node]
    ) -> list[Apply]:
        """The undone applies whose branch saw them in the directory but not their undoing, and so keeps its work."""
        one_sided = merge_bases.only_left | merge_bases.only_right
        found = []
        for each in reversed(self.timeline.applies) if any(node.is_undo for node in one_sided) else ():
            if each.undo_node in one_sided and each.node not in one_sided:
                knowing, other = (left, right) if each.undo_node in merge_bases.only_left else (right, left)
                has_it_again = any(self.ancestry.includes(node, Node(each.source)) for node in knowing)
                if self._is_own_work(other, each) and not has_it_again:
                    found.append(each)
        return found

    def _is_own_work(self, side: Sequence[Node], apply: Apply) -> bool:
        return any(self.ancestry.includes(node, Node(apply.source), directory=False) for node in side)

    def _without_apply(self, root: Entry, apply: Apply) -> Entry:
        after, before = self._trees.root(apply.after), self._trees.root(apply.before)
        return merge_trees(self._trees, after, root, before, "ours", target="base").root
