"""The commands that only read the store: ls, show and diff. They start no sandbox and no event loop."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from shepherd.cli import flags, terminal, views
from shepherd.cli.project import open_store
from shepherd.cli.terminal import say, say_json
from shepherd.presentation import overview
from shepherd.presentation.summary import cache_share, cost
from shepherd.presentation.text import one_line
from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Usage
from shepherd.trace.storage.sizes import format_size
from shepherd.trace.store import Store


def declare_ls(parser: ArgumentParser) -> None:
    flags.add_json(parser)
    parser.set_defaults(run=ls)
    parser.epilog = "Example: shepherd ls"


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
        say((f"The trace takes {size}. `shepherd gc --dry-run` shows all disk use.", "dim"))


def _row(branch: dict[str, Any]) -> Sequence[str]:
    usage = Usage(**branch["usage"])
    return (
        branch["name"],
        branch["head"][: terminal.ID_DIGITS],
        str(branch["steps"]),
        branch["status"],
        branch["from"] or "-",
        f"{usage.total_tokens:,}" if usage.total_tokens else "-",
        cache_share(usage),
        cost(usage),
        branch["task"] or "",
    )


def declare_show(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument("--messages", action="store_true", help="show the conversation up to the commit")
    flags.add_json(parser)
    parser.set_defaults(run=show)
    parser.epilog = "Example: shepherd show fix@7:README.md"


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
            _show_processes(store, commit)
            if patch := changes.patch():
                print()
                views.show_patch(patch)


def _show_processes(store: Store, commit: Commit) -> None:
    if commit.memory or commit.shell.processes:
        from shepherd.sandbox.process_fates import process_fates  # Only now, as it is slow to import.

        print()
        for command, is_kept, fate in process_fates(store.location, commit):
            say(f"Running: {one_line(command, 200)}. ", (fate, "green" if is_kept else "yellow"))


def declare_diff(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument("to", metavar="REF", nargs="?", help="the later commit")
    parser.add_argument("--name-status", action="store_true", help="list the paths only")
    parser.add_argument("--ignored", action="store_true", help="include .git, ignored paths and caches")
    flags.add_json(parser)
    parser.set_defaults(run=diff)
    parser.epilog = "Example: shepherd diff fix@t2 fix"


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
