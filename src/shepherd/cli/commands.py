"""exec and shell: the user's own commands, run on a branch and recorded like an agent's."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace

from shepherd.cli import flags
from shepherd.cli.consoles import Output, Terminal
from shepherd.cli.sessions import command, reopen, session_for
from shepherd.cli.terminal import say_json, warn
from shepherd.engine.run import Run
from shepherd.presentation.overview import commit_data
from shepherd.runtime import effects
from shepherd.sandbox.protocol import Console
from shepherd.sandbox.shell import interactive
from shepherd.trace.events import ShellOutcome
from shepherd.workspace.branch import LiveBranch


async def _run_recorded(
    branch: LiveBranch, script: str, timeout: float | None, console: Console | None
) -> ShellOutcome:
    intent = effects.shell_intent(script, timeout)
    step = await Run(branch).drive(lambda context: effects.perform(context, intent, console=console))
    return step.outcome(ShellOutcome)


def _exit_status(outcome: ShellOutcome) -> int:
    if outcome.timed_out:
        warn("The command ran out of time. Its changes so far are recorded.")
    if outcome.skipped:
        warn(f"Not kept: {', '.join(outcome.skipped)}")
    return outcome.exit_code


def declare_exec(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    flags.add_words(parser)
    flags.add_timeout(parser)
    parser.add_argument("--json", action="store_true", help="print the step's commit, and not the output")
    flags.add_sandbox(parser)
    parser.set_defaults(run=exec)
    parser.epilog = "Example: shepherd exec work -- pytest -q"


@command
async def exec(args: Namespace) -> int:
    script = effects.script_of(args.words)
    async with session_for(args) as session:
        branch = reopen(session, args.branch)
        outcome = await _run_recorded(branch, script, args.timeout, None if args.json else Output())
        if args.json:
            say_json(commit_data(branch.head))
        return _exit_status(outcome)


def declare_shell(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=shell)
    parser.epilog = "Example: shepherd shell fix@t3"


@command
async def shell(args: Namespace) -> int:
    """On an idle branch, the session becomes its next step. Any other ref gets a fork, kept if files changed."""
    async with session_for(args) as session:
        row = session.store.refs.get(args.ref)
        in_place = row is not None and not session.store.refs.is_live(row.id)
        branch = reopen(session, args.ref) if in_place else session.branch_at(args.ref)
        before = branch.head
        try:
            if os.isatty(0):
                warn(f"A shell at {args.ref}. What you change is recorded when you exit.")
                console = Terminal()
                with console.lent():
                    script = interactive(args.ref, os.environ.get("TERM", "dumb"))
                    return _exit_status(await _run_recorded(branch, script, None, console))
            return _exit_status(
                await _run_recorded(branch, os.fsdecode(sys.stdin.buffer.read()), None, Output())
            )
        finally:
            if branch.head.tree != before.tree:
                warn(f"Your changes are on the branch {branch.name}.")
            elif not in_place:
                await branch.drop()
