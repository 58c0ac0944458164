"""Writing a merge into the user's directory, journalled so that it can be finished after a kill, or undone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from shepherd.errors import ShepherdError, StorageError
from shepherd.trace.branches import Branch
from shepherd.trace.causes import remedy
from shepherd.trace.commits import Commit
from shepherd.trace.directory.reconcile import Reconciler
from shepherd.trace.directory.timeline import Apply, Timeline, locked
from shepherd.trace.directory.workdir import Rewriter
from shepherd.trace.images import settings_of
from shepherd.trace.layout import PROJECT, project_of, shown
from shepherd.trace.merging.merge import Merged, merge_trees, transplant
from shepherd.trace.merging.textmerge import Side
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store


class Source(NamedTuple):
    """What is applied: a commit, and the branch that it was reached by, if any."""

    head: Commit
    branch: Branch | None


class Applied(NamedTuple):
    before: Entry
    merged: Merged
    had_before: bool = False
    """Whether nothing was written only because of an earlier apply, whose changes the user has since removed."""
    unlinked: tuple[str, ...] = ()
    """The files that had other hard links, which keep the old content."""


def check_has_project(store: Store, head: Commit) -> None:
    if (image := settings_of(store.graph.trees, head.root)) and not image.has_project:
        raise ShepherdError(
            "This branch holds an image and no directory of yours, so there is nothing to apply it to or sync it "
            "with.",
            hint="Take its changes with `shepherd diff`.",
        )


class Applier:
    """Applies commits to the user's directory, and undoes that.

    `scan` imports the directory as it is. `decide` sees each merge before it is written, and may raise.
    """

    def __init__(self, store: Store, scan: Callable[[], Entry], decide: Callable[[Merged], None]) -> None:
        self._store = store
        self._trees = store.graph.trees
        self._scan = scan
        self._decide = decide

    def plan(self, source: Source, prefer: Side | None) -> Applied:
        """What `apply` would do with no other option. Nothing is written."""
        check_has_project(self._store, source.head)
        before = self._scan()
        return Applied(before, Reconciler(self._store, *source).into_directory(before, prefer, ignored=False))

    def plan_undo(self, source: Source | str, prefer: Side | None) -> tuple[list[Apply], Applied]:
        """What `undo` would do, after the apply that it would take back and any later ones, which wrote nothing."""
        applies = self._applies_of(source)
        last = next((each for each in reversed(applies) if each.before != each.after), None)
        if last is None:
            raise self._nothing_to_undo(source)
        now, trees = self._scan(), self._trees
        after, before = (transplant(trees, trees.root(each), now) for each in (last.after, last.before))
        merged = merge_trees(trees, after, now, before, prefer, target="directory")
        return applies[applies.index(last) :], Applied(now, merged)

    def apply(self, source: Source, prefer: Side | None, *, ignored: bool, again: bool) -> Applied:
        check_has_project(self._store, source.head)
        with locked(self._store):
            self._finish_interrupted()
            reconciler, before = Reconciler(self._store, *source, again=again), self._scan()
            merged = reconciler.into_directory(before, prefer, ignored=ignored)
            self._decide(merged)
            writes = merged.root.ref != before.ref
            unlinked: tuple[str, ...] = ()
            if writes or not reconciler.is_in_directory:
                id = reconciler.bases.timeline.begin_apply(
                    source.head.seq,
                    source.branch,
                    (before.ref, merged.root.ref),
                    merged.kept_in_work_tree,
                    reconciler.reverted,
                    ignored=ignored,
                )
                unlinked = self._write(id, before.ref, merged.root.ref, done="done", failed="undone")
            if writes or again:
                return Applied(before, merged, unlinked=unlinked)
            afresh = Reconciler(self._store, *source, again=True).into_directory(
                before, None, ignored=ignored
            )
            return Applied(before, merged, had_before=afresh.root.ref != before.ref or bool(afresh.conflicts))

    def undo(self, source: Source | str, prefer: Side | None) -> Applied:
        """Take back the latest apply of a source, or of a discarded branch by its name. Later changes stay."""
        root = self._trees.root
        with locked(self._store):
            half_undone = [each for each in Timeline(self._store).unfinished if each.state == "undoing"]
            own = self._applies_of(source, also=half_undone)
            self._finish_interrupted()
            if own and own[-1].state == "undoing":
                return Applied(root(own[-1].undo_from or b""), Merged(root(own[-1].undo_to or b"")))
            (last, *later), (now, merged, *_) = self.plan_undo(source, prefer)
            self._decide(merged)
            timeline = Timeline(self._store)
            with self._store.graph.objects.transaction():
                for wrote_nothing in later:
                    timeline.finish(wrote_nothing.id, "undone")
                timeline.begin_undo(last.id, (now.ref, merged.root.ref))
            unlinked = self._write(last.id, now.ref, merged.root.ref, done="undone", failed="done")
            return Applied(now, merged, unlinked=unlinked)

    def done_since(self, branch: Branch, seq: int, *, undo: bool) -> Applied | None:
        """What an apply of the branch wrote after that execution, or what an undo took back, if there was one."""
        root = self._trees.root
        with locked(self._store):
            self._finish_interrupted()
            applies = Timeline(self._store).applies
        for each in (each for each in applies if each.branch == branch.id and each.before != each.after):
            if undo and each.undo_to and (each.undone_at or 0) >= seq:
                return Applied(root(each.after), Merged(root(each.before)))
            if not undo and each.state == "done" and each.position >= seq:
                return Applied(root(each.before), Merged(root(each.after)))
        return None

    def _applies_of(self, source: Source | str, also: list[Apply] | None = None) -> list[Apply]:
        if isinstance(source, str):
            return [each for each in [*Timeline(self._store).standing, *(also or [])] if each.name == source]
        reconciler = Reconciler(self._store, *source)
        return [*reconciler.applies, *filter(reconciler.is_own, also or [])]

    def _nothing_to_undo(self, source: Source | str) -> ShepherdError:
        if isinstance(source, str):
            name = source
        elif source.branch:
            name = source.branch.name
        else:
            name = source.head.id[:10]
        applied = dict.fromkeys(
            each.name or self._store.graph.get(each.source).id[:10]
            for each in reversed(Timeline(self._store).standing)
            if each.before != each.after
        )
        hint = f"Name one of those that were applied: {', '.join(list(applied)[:10])}." if applied else ""
        return ShepherdError(f"There is no apply to undo for {name} in this directory.", hint=hint)

    def _finish_interrupted(self) -> None:
        timeline = Timeline(self._store)
        for each in timeline.unfinished:
            undoing = each.state == "undoing"
            old, new = (each.undo_from, each.undo_to) if undoing else (each.before, each.after)
            self._rewrite(old or b"", new or b"", strict=False)
            timeline.finish(each.id, "undone" if undoing else "done")

    def _write(self, id: int, old: bytes, new: bytes, *, done: str, failed: str) -> tuple[str, ...]:
        self._store.graph.database.sync()
        timeline = Timeline(self._store)
        try:
            unlinked = self._rewrite(old, new, strict=True)
        except Exception:
            with suppress(ShepherdError):  # If this fails too, the journal still says what was under way.
                self._rewrite(new, old, strict=False)
                timeline.finish(id, failed)
            raise
        timeline.finish(id, done)
        return unlinked

    def _rewrite(self, old: bytes, new: bytes, *, strict: bool) -> tuple[str, ...]:
        rewriter = Rewriter(self._trees, strict=strict)
        projects = [project_of(self._trees, self._trees.root(snapshot)) for snapshot in (old, new)]
        try:
            rewriter.rewrite(self._store.graph.layout.project, *projects)
        except OSError as error:
            raise StorageError(
                f"Cannot change {shown((PROJECT, *rewriter.current))}: {error.strerror}. "
                f"What was written is taken back.",
                hint=remedy(error, "Mend that, then apply again."),
            ) from error
        return tuple(shown((PROJECT, *path)) for path in rewriter.unlinked)
