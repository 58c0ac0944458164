"""log: a branch's history by turns or by commits, drawn as a graph."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shepherd.cli import flags, graph, terminal, views
from shepherd.cli.project import open_store
from shepherd.cli.terminal import say, say_json
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.presentation import overview
from shepherd.presentation.rows import Row, rows_of
from shepherd.presentation.summary import spending
from shepherd.trace import history, stops
from shepherd.trace.commits import Commit
from shepherd.trace.store import Store

_POLL_SECONDS = 0.05


def declare_log(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", nargs="?", help="default: every branch")
    parser.add_argument(
        "--commits", action="store_true", help="show a line for each commit, not for each turn"
    )
    parser.add_argument("--turn", metavar="N", type=flags.count, help="show the commits of this turn of REF")
    parser.add_argument("-n", metavar="N", type=flags.count, dest="last", help="show only the last N commits")
    parser.add_argument(
        "-f",
        "--follow",
        action="store_true",
        help="keep printing new commits, until Ctrl-C or the branch is discarded",
    )
    parser.add_argument("--json", action="store_true", help="print one commit a line, oldest first")
    parser.set_defaults(run=log)
    parser.epilog = "Example: shepherd log fix --turn 3"


def log(args: Namespace) -> None:
    if args.turn and (args.follow or not args.ref):
        raise InvalidValue("--turn opens one turn of one branch.", hint="Name the branch, and leave out -f.")
    with open_store() as store:
        if args.follow:
            _follow(store, args)
            return
        heads = [store.commit(args.ref).seq] if args.ref else [each.head for each in store.refs.all()]
        commits = _commits(store, args, heads)
        if args.json:
            for commit in commits:
                say_json(overview.commit_data(commit))
            return
        names: dict[int, list[str]] = {}
        for branch in store.refs.all():
            names.setdefault(branch.head, []).append(branch.name)
        if args.turn:
            for commit in commits:
                views.show_log_line(commit, "●", names.get(commit.seq, ()))
        elif args.commits or args.last:
            _draw_commits(commits, names)
        else:
            _draw_rows(commits, names)
        if args.ref and not args.turn:
            _show_ending(store, args.ref, heads[0])


def _commits(store: Store, args: Namespace, heads: list[int]) -> list[Commit]:
    if args.turn:
        store.commit(f"{args.ref}@t{args.turn}")  # It says which turns there are, if this is none.
        turn = next(row for row in rows_of(store.graph.log(heads[0])) if row.number == args.turn)
        own = {commit.seq: commit for row in turn.with_subagents() for commit in row.commits}
        own |= {turn.call.seq: turn.call} if turn.call else {}
        return _last([own[seq] for seq in sorted(own)], args.last)
    if args.ref and (args.json or args.last):
        since = max(0, store.graph.get(heads[0]).index + 1 - args.last) if args.last else 0
        return store.graph.log(heads[0], since)
    commits = graph.reachable(store.graph, heads)
    if args.json or args.last:
        return _last(sorted(commits, key=lambda commit: commit.seq), args.last)
    return commits


def _last(commits: list[Commit], count: int | None) -> list[Commit]:
    return commits[-count:] if count else commits


def _show_ending(store: Store, ref: str, head: int) -> None:
    if total := spending(store.graph.usage(head)):
        say((f"Total: {total}", "dim"))
    branch = store.refs.get(ref)
    if branch and not store.refs.is_live(branch.id) and (stop := stops.at(store.graph, head, branch.id)):
        say((f"Stopped: {stop.cause}", "red"))


def _draw_commits(commits: list[Commit], names: dict[int, list[str]]) -> None:
    for lanes, commit in graph.draw(commits):
        if commit:
            views.show_log_line(commit, lanes, names.get(commit.seq, ()))
        else:
            say(lanes)


def _rows_by_first_commit(commits: Sequence[Commit]) -> dict[int, list[Row]]:
    """Each row of the graph, followed by those of its subagents. A fork within a turn has a row for its own part."""
    by_seq = {commit.seq: commit for commit in commits}
    parents = {commit.parent_seq for commit in commits}
    found: dict[int, list[Row]] = {}
    taken: set[int] = set()
    for tip in (commit for commit in commits if commit.seq not in parents):
        line = [tip]
        while (parent := line[-1].parent_seq) is not None:
            line.append(by_seq[parent])
        group: list[Row] = []
        for row in rows_of(line[::-1]):
            group = group if row.depth else []
            if own := [commit for commit in row.commits if commit.seq not in taken]:
                changes = [pair for pair in row.changes if pair[1].seq not in taken]
                if not group:
                    found[own[0].seq] = group
                group.append(replace(row, commits=own, changes=changes))
        taken.update(commit.seq for commit in line)
    return found


def _draw_rows(commits: list[Commit], names: dict[int, list[str]]) -> None:
    rows = _rows_by_first_commit(commits)
    for lanes, commit in graph.draw(commits):
        if commit is None:
            say(lanes)
            continue
        for row in rows.get(commit.seq, ()):
            heads = [name for each in row.commits for name in names.get(each.seq, ())]
            views.show_row(row, lanes.replace("●", "│") if row.depth else lanes, heads)


def _follow(store: Store, args: Namespace) -> None:
    if args.ref is None:
        raise ShepherdError("log -f follows one branch.", hint="Name it; `shepherd ls` lists them.")

    def report(commits: Iterable[Commit]) -> None:
        for commit in commits:
            if args.json:
                say_json(overview.commit_data(commit))
            else:
                views.show_log_line(commit, "●", ())
        sys.stdout.flush()

    branch = store.branch(args.ref)
    moves = len(store.refs.reflog(branch.id))
    seen = store.graph.log(branch.head)
    report(_last(seen, args.last))
    while True:
        time.sleep(_POLL_SECONDS)
        now = store.refs.get(args.ref)
        # A revert or discard between two polls may have left commits behind. The former heads lead to them.
        heads = store.refs.reflog(branch.id)[moves:]
        moves += len(heads)
        gone = now is None or now.id != branch.id
        if not heads and now is not None and not gone:
            heads = [now.head]
        for head in heads:
            if head == seen[-1].seq:
                continue
            new = store.graph.log(head, seen[-1].index)
            if new and new[0].seq == seen[-1].seq:
                report(new[1:])
                seen += new[1:]
            else:
                whole = store.graph.log(head)
                new = history.after(whole, seen)
                terminal.warn(
                    f"{branch.name} was reverted; it now parts after step {len(whole) - len(new) - 1}."
                )
                report(new)
                seen = whole
        if gone:
            terminal.warn(f"{branch.name} was discarded.")
            return
