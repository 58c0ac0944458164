"""The commands that make, move, join and drop branches."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from shepherd.cli import flags, views
from shepherd.cli.forking import report_created, report_fork
from shepherd.cli.sessions import command, image_of, reopen, session_for
from shepherd.cli.terminal import ID_DIGITS, say, say_json, warn
from shepherd.errors import MergeConflict, StoreCorrupt, UnsettledConflict
from shepherd.presentation import overview
from shepherd.presentation.summary import call, summary
from shepherd.presentation.text import one_line
from shepherd.runtime import directory
from shepherd.runtime.compensation import UndoReport
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.resume import has_follow_up
from shepherd.runtime.scope import scope_of
from shepherd.trace.branches import check_name
from shepherd.trace.directory.timeline import Timeline
from shepherd.trace.store import Store

_LISTED = 20


def declare_new(parser: ArgumentParser) -> None:
    flags.add_new_branch(parser)
    flags.add_model(parser)
    flags.add_image(parser)
    flags.add_backend(parser)
    flags.add_env(parser)
    flags.add_json(parser)
    parser.set_defaults(run=new)
    parser.epilog = "Example: shepherd new work"


@command
async def new(args: Namespace) -> None:
    check_name(args.branch)
    async with session_for(args, create=True) as session:
        session.store.refs.check_free(args.branch)
        branch = await session.open(args.branch, args.model, image_of(args), project=not args.no_project)
    report_created(args, branch.name, branch.head, f"Try `shepherd exec {branch.name} -- ls`.")


@command
async def fork_in_session(args: Namespace) -> None:
    async with session_for(args) as session:
        branch = await BranchLeases(session).fork(args.ref, args.branch, args.model, args.note)
        report_fork(args, branch.name, branch.log(), has_follow_up=has_follow_up(branch))


def _report_undo(args: Namespace, report: UndoReport, message: str) -> int:
    if args.json:
        say_json(msgspec.structs.asdict(report))
    else:
        say(message)
        for heading, effects in (
            ("Compensated", report.compensated),
            ("Cannot be undone", report.irreversible),
            ("Could not be compensated", report.failed),
            ("Back in the history, but already compensated", report.already_compensated),
        ):
            for effect in effects:
                say(f"{heading}: {call(effect.name, effect.args)} {effect.problem}".rstrip())
    return 1 if report.failed else 0


def _move_if_damaged(store: Store, name: str, ref: str | None) -> bool:
    """If the branch's head cannot be read, move the branch to `ref` without opening it, and return True.

    With no `ref`, the branch is dropped.
    """
    row = store.branch(name)
    try:
        store.graph.get(row.head)
    except StoreCorrupt as error:
        store.refs.move(store.refs.lock(row).id, None if ref is None else store.commit(ref).seq)
        warn(
            f"{error}\n{name} was {'discarded' if ref is None else 'moved'} all the same. Nothing was compensated."
        )
        return True
    return False


def declare_revert(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    flags.add_ref(parser)
    flags.add_json(parser)
    parser.set_defaults(run=revert)
    parser.epilog = "Example: shepherd revert fix fix@t3"


@command
async def revert(args: Namespace) -> int:
    async with session_for(args) as session:
        if _move_if_damaged(session.store, args.branch, args.ref):
            return 0
        branch = reopen(session, args.branch)
        report = await scope_of(branch).revert(args.ref)
    undo = f"shepherd revert {branch.name} {report.previous[:ID_DIGITS]}"
    where = f"{branch.head.id[:ID_DIGITS]} (step {branch.head.index})"
    return _report_undo(args, report, f"{branch.name} is now at {where}. To undo this: `{undo}`.")


def declare_discard(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    flags.add_json(parser)
    parser.set_defaults(run=discard)
    parser.epilog = "Example: shepherd discard retry"


@command
async def discard(args: Namespace) -> int:
    async with session_for(args) as session:
        if _move_if_damaged(session.store, args.branch, None):
            return 0
        report = await scope_of(reopen(session, args.branch)).discard()
    undo = f"shepherd fork {report.previous[:ID_DIGITS]} {args.branch}"
    return _report_undo(args, report, f"Discarded {args.branch}. To get it back: `{undo}`.")


@contextmanager
def _conflict_hint_as_flags() -> Iterator[None]:
    """The library's hint for a conflict names a Python argument. This replaces it with one that names the flag."""
    try:
        yield
    except UnsettledConflict as error:
        hint = "Choose a side with `--on-conflict ours` or `theirs`, or get markers to edit with `mark`."
        raise MergeConflict(f"{error.cause}\n", error.paths, hint=hint) from None


def _report_merge(args: Namespace, report: MergeReport, message: str, listed: int | None = _LISTED) -> None:
    if args.json:
        say_json(msgspec.structs.asdict(report))
        return
    say(message if report.paths else "No file of the project changed.")
    for path in report.paths[:listed]:
        say(f"  {views.quoted(path)} ({one_line(report.changes[path], 400)})")
    if listed and len(report.paths) > listed:
        say(f"  and {len(report.paths) - listed:,} more")
    for note in report.notes:
        say(note)
    for path, why in report.conflicts.items():
        how = "marked for editing" if args.on_conflict == "mark" else f"settled as {args.on_conflict}"
        warn(f"Conflict in {views.quoted(path)} ({why}): {how}.")
    if report.left_out:
        warn(one_line(f"Left out: {', '.join(report.left_out)}", 400))


def declare_merge(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument("--into", metavar="BRANCH", required=True, help="the branch that takes the changes")
    flags.add_on_conflict(parser)
    flags.add_json(parser)
    parser.set_defaults(run=merge)
    parser.epilog = "Example: shepherd merge retry --into fix"


@command
async def merge(args: Namespace) -> None:
    async with session_for(args) as session:
        with _conflict_hint_as_flags():
            report = await scope_of(reopen(session, args.into)).merge(args.ref, on_conflict=args.on_conflict)
    _report_merge(args, report, f"Merged {args.ref} into {args.into}:")


def declare_sync(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    flags.add_on_conflict(parser)
    flags.add_json(parser)
    flags.add_backend(parser)
    parser.set_defaults(run=sync)
    parser.epilog = "Example: shepherd sync fix"


@command
async def sync(args: Namespace) -> None:
    async with session_for(args) as session:
        with _conflict_hint_as_flags():
            report = await scope_of(reopen(session, args.branch)).sync(on_conflict=args.on_conflict)
    _report_merge(args, report, f"Merged the directory's changes into {args.branch}:")


def declare_apply(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    parser.add_argument("--undo", action="store_true", help="take back the branch's latest apply")
    parser.add_argument("--ignored", action="store_true", help="write ignored paths too")
    parser.add_argument(
        "--again",
        action="store_true",
        help="write also what an earlier apply wrote, and you have since removed",
    )
    parser.add_argument(
        "--git-branch", metavar="NAME", help="write no file, but make this Git branch of the agent's commits"
    )
    flags.add_on_conflict(parser)
    flags.add_json(parser)
    flags.add_backend(parser)
    parser.set_defaults(run=apply)
    parser.epilog = "Example: shepherd apply fix --git-branch agent/fix"


@command
async def apply(args: Namespace) -> None:
    options = directory.Options(args.on_conflict, args.ignored, args.undo, args.git_branch, args.again)
    options.check()
    async with session_for(args) as session:
        with _conflict_hint_as_flags():
            if args.undo and _was_applied_and_discarded(session.store, args.branch):
                report = await directory.undo(session, args.branch, args.on_conflict)
            else:
                report = await directory.apply(
                    session, directory.source_of(session.store, args.branch), options
                )
    if args.undo:
        message = f"Took back the latest apply of {args.branch}:"
    elif args.git_branch:
        message = f"Committed {args.branch}, and left your files as they are:"
    else:
        message = f"Applied {args.branch} (`shepherd apply {args.branch} --undo` takes it back):"
    _report_merge(args, report, message, listed=None)


def _was_applied_and_discarded(store: Store, name: str) -> bool:
    return not store.refs.get(name) and any(each.name == name for each in Timeline(store).applies)


def declare_bisect(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument(
        "--check", metavar="CMD", required=True, help="a command that exits with 0 when all is well"
    )
    parser.add_argument(
        "--good", metavar="REF", help="an earlier step at which it passes (default: the first)"
    )
    flags.add_timeout(parser)
    flags.add_json(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=bisect)
    parser.epilog = 'Example: shepherd bisect fix --check "pytest -q"'


@command
async def bisect(args: Namespace) -> None:
    async with session_for(args) as session, session.scratch(args.ref) as branch:
        timeout = 600 if args.timeout is None else args.timeout
        found = await scope_of(branch).bisect(args.check, good=args.good, timeout=timeout)
        if args.json:
            say_json(found and overview.commit_data(found))
        elif found is None:
            say(f"The check passes at {args.ref}.")
        elif found.index == (session.store.commit(args.good).index if args.good else 0):
            say(f"The check fails already at step {found.index}. Name a step at which it passes with --good.")
        else:
            # The intent of the same position says more than the outcome, which may be only an exit code.
            position = found.event.at
            cause = next(
                c for c in branch.log() if c.seq == found.seq or (position and c.event.at == position)
            )
            say(
                f"The check first fails at step {found.index}, {found.id[:ID_DIGITS]}: {summary(cause.event)}"
            )
            views.show_patch(session.store.diff(found, branch.log()[found.index - 1]).patch())
