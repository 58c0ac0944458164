"""The commands that only read the store: ls, log, show and diff. They start no sandbox and no event loop."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from shepherd.cli import graph, terminal, views
from shepherd.cli.project import open_store
from shepherd.cli.terminal import say, say_json
from shepherd.errors import ShepherdError
from shepherd.presentation import overview
from shepherd.presentation.summary import cache_share, cost, spending
from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Usage
from shepherd.trace.storage.sizes import format_size
from shepherd.trace.store import Store

_POLL_SECONDS = 0.05


def ls(args: Namespace) -> None:
    with open_store() as store:
        branches = [overview.branch_data(store, branch) for branch in store.refs.all()]
    if args.json:
        say_json(branches)
    elif not branches:
        say("There are no branches. Start one with `shepherd run` or `shepherd new`.")
    else:
        heading = ("BRANCH", "HEAD", "STEPS", "STATUS", "FROM", "TOKENS", "CACHED", "COST", "TASK")
        terminal.say_table([heading, *map(_row, branches)])
        size = format_size(os.path.getsize(store.graph.database.path))
        print(terminal.paint(f"The trace takes {size}. `shepherd gc --dry-run` shows all disk use.", "dim"))


def _row(branch: dict[str, Any]) -> Sequence[str]:
    usage = Usage(**branch["usage"])
    return (
        branch["name"],
        branch["head"][: views.ID_DIGITS],
        str(branch["steps"]),
        branch["status"],
        branch["from"] or "-",
        f"{usage.total_tokens:,}" if usage.total_tokens else "-",
        cache_share(usage),
        cost(usage),
        branch["task"] or "",
    )


def log(args: Namespace) -> None:
    with open_store() as store:
        if args.follow:
            _follow(store, args)
            return
        heads = [store.commit(args.ref).seq] if args.ref else [each.head for each in store.refs.all()]
        if args.ref and (args.json or args.last):
            since = max(0, store.graph.get(heads[0]).index + 1 - args.last) if args.last else 0
            commits = store.graph.log(heads[0], since)
        else:
            commits = graph.reachable(store.graph, heads)
            if args.json or args.last:
                commits = _last(sorted(commits, key=lambda commit: commit.seq), args.last)
        if args.json:
            for commit in commits:
                say_json(overview.commit_data(commit))
            return
        draw(store, commits)
        if args.ref and (total := spending(store.graph.usage(heads[0]))):
            print(terminal.paint(f"Total: {total}", "dim"))


def _last(commits: list[Commit], count: int | None) -> list[Commit]:
    return commits[-count:] if count else commits


def draw(store: Store, commits: list[Commit]) -> None:
    names: dict[int, list[str]] = {}
    for branch in store.refs.all():
        names.setdefault(branch.head, []).append(branch.name)
    width = terminal.columns()
    for lanes, commit in graph.draw(commits):
        print(views.log_line(commit, lanes, names.get(commit.seq, ()), width) if commit else lanes)


def _follow(store: Store, args: Namespace) -> None:
    if args.ref is None:
        raise ShepherdError("log -f follows one branch.", hint="Name it; `shepherd ls` lists them.")

    def report(commits: Iterable[Commit]) -> None:
        for commit in commits:
            if args.json:
                say_json(overview.commit_data(commit))
            else:
                print(views.log_line(commit, "●", (), terminal.columns()))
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


def show(args: Namespace) -> None:
    ref, colon, path = args.ref.partition(":")
    with open_store() as store:
        commit = store.commit(ref)
        if colon:
            terminal.say_bytes(commit.read(path))
        elif args.messages and args.json:
            say_json(store.messages(commit))
        elif args.messages:
            for message in store.messages(commit):
                views.show_message(message)
        else:
            parent = commit if commit.parent_seq is None else store.graph.get(commit.parent_seq)
            changes = store.diff(commit, parent)
            if args.json:
                say_json({**overview.commit_data(commit), "changes": overview.changes_data(changes)})
                return
            asked = history.intents(store.log(commit)).get(commit.seq)
            views.show_commit(commit, asked.event if asked else None)
            if patch := changes.patch():
                print()
                views.show_patch(patch)


def diff(args: Namespace) -> None:
    with open_store() as store:
        changes = store.diff(args.to, args.ref) if args.to else store.diff(args.ref)
        listed = [change for change in changes if args.ignored or not change.by_product]
        if args.json:
            say_json(
                {"changes": overview.changes_data(listed), "patch": changes.patch(by_products=args.ignored)}
            )
        elif args.name_status:
            for change in listed:
                print(f"{change.status[0].upper()}\t{views.quoted(change.path)}")
        else:
            views.show_patch(changes.patch(by_products=args.ignored))
