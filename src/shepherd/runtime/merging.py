"""`merge` as an operation on scopes, and the reports and conflicts that it shares with `apply` and `sync`."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct, convert, to_builtins

from shepherd.errors import InvalidValue, MergeConflict, ShepherdError, UnsettledConflict
from shepherd.runtime.operations import Caller, OperationResult, operate
from shepherd.sandbox.threads import in_thread
from shepherd.trace import events
from shepherd.trace.commits import Commit, Graph, State
from shepherd.trace.directory.scan import Progress
from shepherd.trace.info import Info
from shepherd.trace.merging.bases import Bases
from shepherd.trace.merging.diff import Change, Diff, describe
from shepherd.trace.merging.merge import Merged, merge_trees
from shepherd.trace.merging.textmerge import Side
from shepherd.trace.store import Store
from shepherd.workspace.branch import BranchRef, LiveBranch

_MARKER = re.compile(rb"^(<<<<<<< ours|>>>>>>> theirs)\r?$", re.MULTILINE)


class MergeReport(Struct):
    """What a merge, sync or apply did."""

    paths: list[str]
    """The project's paths that changed. By-products are among them only where `apply` wrote those."""
    left_out: list[str] = []
    """The paths whose changes were not taken: by-products, and for `apply` what lies outside the project."""
    conflicts: dict[str, str] = {}
    """The conflicts that were settled by choosing a side, or marked for editing."""
    changes: dict[str, str] = {}
    """For each of `paths`: "added", "modified" or "deleted", and then its new mode or where it links to."""
    notes: list[str] = []
    """What else there is to know, such as why nothing was written."""


def report_of(changes: Iterable[Change], merged: Merged) -> MergeReport:
    described: dict[str, str] = {}
    for change in changes:  # A file that became a directory is there twice.
        earlier = described.get(change.path)
        described[change.path] = f"{earlier}, then {describe(change)}" if earlier else describe(change)
    return MergeReport(list(described), sorted(merged.kept), merged.conflicts, described)


def preferred_side(on_conflict: str) -> Side | None:
    if on_conflict not in ("raise", "ours", "theirs", "mark"):
        raise InvalidValue(
            f"on_conflict cannot be {on_conflict!r}.", hint='Use "raise", "ours", "theirs" or "mark".'
        )
    return "ours" if on_conflict == "ours" else "theirs" if on_conflict == "theirs" else None


def conflict(
    conflicts: Mapping[str, str], advice: str, kind: type[MergeConflict] = UnsettledConflict
) -> MergeConflict:
    listed = [f"  {path}: {why}" for path, why in sorted(conflicts.items())]
    more = [f"  and {len(listed) - 20} more"] if len(listed) > 20 else []
    return kind(
        "\n".join(["These paths conflict, so nothing was changed:", *listed[:20], *more, ""]),
        sorted(conflicts),
        hint=advice,
    )


def refuse_markers(graph: Graph, source: Commit) -> None:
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
        raise conflict(left, "Edit the marked lines in that scope first.", MergeConflict)


def merged_into(
    store: Store, head: Commit, source: Commit, prefer: Side | None = None
) -> tuple[Merged, Info] | None:
    """The merge, and what later ones must know of it to find their base. None if `head` has `source` already."""
    if (base := Bases(store).of_branches(head, source)) is None:
        return None
    refuse_markers(store.graph, source)
    merged = merge_trees(store.graph.trees, base.root, head.root, source.root, prefer)
    if base.is_graft:
        return merged, {"graft": True}
    return merged, omissions(merged) if base.brings_directory else {}


def omissions(merged: Merged) -> Info:
    """Without this, the user's changes to a by-product that was left out would later look undone by the branch."""
    return {"left_out": merged.kept_in_work_tree} if merged.kept_in_work_tree else {}


async def merge_once(
    ref: BranchRef,
    op: str,
    args: dict[str, Any],
    work: Callable[[LiveBranch, Caller], Awaitable[MergeReport]],
) -> MergeReport:
    """A task that is resumed between a merge's commit and its outcome gets the report of that merge."""

    async def action(caller: Caller) -> OperationResult:
        branch = ref.branch
        if caller and caller.resumed:
            for commit in branch.store.graph.log(branch.head.seq, kinds="merge"):
                if commit.info.get("origin") == caller.commit.seq:
                    return OperationResult(branch.head, commit.info["report"])
        async with branch.files:
            report = await work(branch, caller)
        return OperationResult(branch.head, to_builtins(report))

    return convert((await operate(ref, op, args, action)).result, MergeReport)


async def merge(source: Commit, on_conflict: str, branch: LiveBranch, caller: Caller) -> MergeReport:
    store, head, prefer = branch.store, branch.head, preferred_side(on_conflict)
    branch.check_open()

    def compute(_: Progress) -> tuple[Merged, Info, MergeReport] | None:
        if (found := merged_into(store, head, source, prefer)) is None:
            return None
        return *found, report_of(Diff(store.graph.trees, head.root, found[0].root).own, found[0])

    if (found := await in_thread(compute, pool=branch.session.mergers)) is None:
        return MergeReport([])
    merged, info, report = found
    refuse_conflicts(merged, on_conflict)
    commit_merge(branch, head, merged, report, on_conflict, source, info, caller)
    return report


def refuse_conflicts(merged: Merged, on_conflict: str) -> None:
    if merged.conflicts and on_conflict == "raise":
        raise conflict(
            merged.conflicts,
            'Choose a side with on_conflict="ours" or "theirs", or get markers to edit with "mark".',
        )


def commit_merge(
    branch: LiveBranch,
    head: Commit,
    merged: Merged,
    report: MergeReport,
    on_conflict: str,
    source: Commit,
    info: Info,
    caller: Caller,
) -> None:
    """`head` is the commit that the merge was computed for."""
    if branch.head.snapshot != head.snapshot:
        raise ShepherdError(
            f"{branch.name} was reverted during the merge, so nothing was merged.", hint="Try again."
        )
    state = State(
        merged.root.ref, merged.root.tree or bytes.fromhex(head.tree), branch.head.shell, branch.head.memory
    )
    marked = tuple(sorted(merged.conflicts)) if on_conflict == "mark" else ()
    if caller:
        info = {**info, "origin": caller.commit.seq, "report": to_builtins(report)}
    branch.append(events.Merge(tuple(report.paths), marked), state, other=source, info=info)
