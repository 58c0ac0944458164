"""`merge` and `apply` as operations on scopes, and the conflicts that they raise."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from shepherd.errors import InvalidValue, MergeConflict, ShepherdError
from shepherd.runtime.branch import LiveBranch
from shepherd.runtime.operations import Done, operate
from shepherd.runtime.run import Step
from shepherd.sandbox.threads import in_thread
from shepherd.trace import events
from shepherd.trace.apply import Applier
from shepherd.trace.commits import Commit, Graph, State
from shepherd.trace.diff import Diff
from shepherd.trace.importer import import_project
from shepherd.trace.merge import Merged, common_base, merge_trees
from shepherd.trace.scan import Progress
from shepherd.trace.store import Store
from shepherd.trace.textmerge import Side
from shepherd.trace.trees import Entry, Trees

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope
    from shepherd.runtime.session import Session

_MARKER = re.compile(rb"^(<<<<<<< ours|>>>>>>> theirs)\r?$", re.MULTILINE)


class MergeReport(Struct):
    """What a merge or apply did."""

    paths: list[str]
    """The project's paths that changed, by-products aside."""
    left_out: list[str] = []
    """The by-products whose changes were not taken."""
    conflicts: dict[str, str] = {}
    """The conflicts that were settled by choosing a side, or marked for editing."""


def _report(trees: Trees, before: Entry, merged: Merged) -> dict[str, Any]:
    paths = Diff(trees, before, merged.root).own_paths()
    data: dict[str, Any] = msgspec.to_builtins(MergeReport(paths, sorted(merged.kept), merged.conflicts))
    return data


def _check(on_conflict: str) -> Side | None:
    if on_conflict not in ("raise", "ours", "theirs", "mark"):
        raise InvalidValue(f'on_conflict cannot be {on_conflict!r}. Use "raise", "ours", "theirs" or "mark".')
    return "ours" if on_conflict == "ours" else "theirs" if on_conflict == "theirs" else None


def _conflict(conflicts: Mapping[str, str], advice: str) -> MergeConflict:
    listed = [f"  {path}: {why}" for path, why in sorted(conflicts.items())]
    more = [f"  and {len(listed) - 20} more"] if len(listed) > 20 else []
    return MergeConflict(
        "\n".join(["These paths conflict, so nothing was changed:", *listed[:20], *more, advice]),
        sorted(conflicts),
    )


def _refuse_markers(graph: Graph, source: Commit) -> None:
    """A scope in which conflicts were marked goes nowhere until the markers are gone."""
    merges = graph.log(source.seq, kinds="merge")
    marked = {
        path for commit in merges if isinstance(commit.event, events.Merge) for path in commit.event.marked
    }
    left = {}
    for path in marked:
        try:
            if _MARKER.search(source.read(path)):
                left[path] = "it still has conflict markers"
        except ShepherdError:
            continue
    if left:
        raise _conflict(left, "Edit the marked lines in that scope first.")


async def merge(target: Scope, source: Commit, on_conflict: str) -> MergeReport:
    prefer = _check(on_conflict)

    async def action(_: Step | None) -> Done:
        branch = target._branch
        async with branch.files:
            report = await _merge(branch, source, prefer, on_conflict)
        return Done(branch.head, report)

    done = await operate(target, "merge", {"source": source.id, "on_conflict": on_conflict}, action)
    return msgspec.convert(done.result, MergeReport)


def merged_into(graph: Graph, head: Commit, source: Commit, prefer: Side | None = None) -> Merged | None:
    """None if `head` has `source` already."""
    if (base := common_base(graph, head, source)) is None:
        return None
    _refuse_markers(graph, source)
    return merge_trees(graph.trees, base, head.root, source.root, prefer)


async def _merge(branch: LiveBranch, source: Commit, prefer: Side | None, on_conflict: str) -> dict[str, Any]:
    graph, head = branch.store.graph, branch.head
    branch.check_open()

    def compute(_: Progress) -> tuple[Merged, dict[str, Any]] | None:
        merged = merged_into(graph, head, source, prefer)
        return (merged, _report(graph.trees, head.root, merged)) if merged else None

    if (found := await in_thread(compute, pool=branch.session.mergers)) is None:
        return {"paths": []}
    merged, report = found
    if merged.conflicts and on_conflict == "raise":
        raise _conflict(
            merged.conflicts,
            'Choose a side with on_conflict="ours" or "theirs", or get markers to edit with "mark".',
        )
    if branch.head.snapshot != head.snapshot:
        raise ShepherdError(f"{branch.name} was reverted during the merge, so nothing was merged. Try again.")
    state = State(merged.root.ref, merged.root.tree or bytes.fromhex(head.tree), branch.head.shell)
    marked = tuple(sorted(merged.conflicts)) if on_conflict == "mark" else ()
    branch.append(events.Merge(tuple(report["paths"]), marked), state, other=source)
    return report


def _applier(store: Store, cache: str, progress: Progress, decide: Callable[[Merged], None]) -> Applier:
    graph = store.graph
    return Applier(
        store,
        lambda: import_project(graph.trees, graph.layout.project, store.path, cache, progress).root,
        decide,
    )


async def preview_apply(session: Session, source: Commit) -> tuple[Entry, Merged]:
    """The directory's tree, and what `apply` would make of it."""
    store, cache = session.store, session.cache.path
    _refuse_markers(store.graph, source)
    return await in_thread(lambda progress: _applier(store, cache, progress, lambda _: None).plan(source))


async def apply(scope: Scope, on_conflict: str, ignored: bool, undo: bool) -> MergeReport:
    prefer = _check(on_conflict)

    def decide(merged: Merged) -> None:
        if merged.conflicts and on_conflict == "raise":
            raise _conflict(
                merged.conflicts,
                'Keep the directory\'s side with on_conflict="ours", take the other with "theirs", or write '
                'markers with "mark".',
            )

    async def action(_: Step | None) -> Done:
        session, head = scope._session, scope._branch.head
        store, cache = session.store, session.cache.path

        def work(progress: Progress) -> dict[str, Any]:
            applier = _applier(store, cache, progress, decide)
            if undo:
                return _report(store.graph.trees, *applier.undo(prefer))
            _refuse_markers(store.graph, head)
            return _report(store.graph.trees, *applier.apply(head, prefer, ignored))

        return Done(head, await in_thread(work, session.observer.progress))

    args = {"on_conflict": on_conflict, "ignored": ignored, "undo": undo}
    return msgspec.convert((await operate(scope, "apply", args, action)).result, MergeReport)
