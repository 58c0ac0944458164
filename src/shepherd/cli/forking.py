"""fork. A plain one only adds a row to the store, so it does without a session, whose modules are slow to import."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import closing
from importlib import import_module

from shepherd.cli import flags
from shepherd.cli.project import open_store
from shepherd.cli.terminal import ID_DIGITS, say, say_json
from shepherd.trace import history
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit
from shepherd.workspace.origin import origin_of


def report_created(args: Namespace, name: str, head: Commit, advice: str) -> None:
    if args.json:
        say_json({"name": name, "head": head.id})
    else:
        say(f"Created {name} at {head.id[:ID_DIGITS]}. {advice}")


def report_fork(args: Namespace, name: str, log: list[Commit], *, has_follow_up: bool = False) -> None:
    unfinished = has_follow_up or any(end is None for _, end in history.tasks(log))
    report_created(
        args, name, log[-1], f"Carry on with `shepherd {'resume' if unfinished else 'shell'} {name}`."
    )


def declare_fork(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    flags.add_new_branch(parser)
    flags.add_model(parser)
    flags.add_note(parser)
    flags.add_json(parser)
    parser.set_defaults(run=fork)
    parser.epilog = 'Example: shepherd fork fix@t3 retry --note "Leave the public API alone"'


def fork(args: Namespace) -> int | None:
    if args.note is None and args.model is None:
        with closing(open_store()) as store:
            if args.branch is not None:
                check_name(args.branch)
            origin = origin_of(store, args.ref)
            log = store.graph.log(origin.commit.seq)
            if not any(commit.event.kind == "inject" for commit in log):
                settings = {**origin.settings, "from": origin.name}
                branch = store.refs.create(args.branch, "fork-", origin.commit.seq, settings)
                report_fork(args, branch.name, log)
                return None
    status: int | None = import_module("shepherd.cli.branching").fork_in_session(args)
    return status
