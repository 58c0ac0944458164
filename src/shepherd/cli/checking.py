"""`shepherd fsck`: finding damage in a store and its cache, and repairing it."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from contextlib import closing

from msgspec import to_builtins

from shepherd.cli import flags
from shepherd.cli.printers import Reporter
from shepherd.cli.project import project_directory
from shepherd.cli.terminal import say, say_json
from shepherd.errors import ShepherdError
from shepherd.presentation.text import counted
from shepherd.sandbox.overlay import userns_worker
from shepherd.sandbox.overlay.audit import Audit
from shepherd.trace.recovery.cached import refill_from
from shepherd.trace.recovery.heads import BranchRepair
from shepherd.trace.recovery.repair import Repair, repair
from shepherd.trace.storage.cache import Cache, forget_imports
from shepherd.trace.storage.fsck import Findings, check
from shepherd.trace.storage.location import Location, project_of_store
from shepherd.trace.store import Store, existing_store, is_store

_REPAIR_HINT = "`shepherd fsck --repair` saves all that is whole, and keeps the damaged database aside."
_TABLE_CONTENTS = {
    "annotations": "labels",
    "applies": "records of applies, which `apply --undo` needs",
    "branches": "branches' settings, such as the model",
    "directory_states": "records of the directory's history, which merges of separate imports need",
    "former_heads": "records of reverted and discarded heads",
    "handles": "links from tasks to their forks",
    "images": "records of imported images, which are imported again as needed",
    "in_flight": "records of tool calls that were under way",
    "lasting_effects": "records of tool calls that can be compensated",
}


def declare_fsck(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--repair", action="store_true", help="rebuild a damaged store from all that is whole in it"
    )
    flags.add_json(parser)
    parser.set_defaults(run=fsck)
    parser.epilog = "Example: shepherd fsck --repair"


def fsck(args: Namespace) -> int:
    project = project_directory()
    with closing(Reporter()) as reporter:
        location = _location(project)
        findings, repaired = check(location, reporter.progress), None
        is_damaged = bool(findings.problems)
        if is_damaged:
            forget_imports(location)
        if is_damaged and args.repair:
            repaired = repair(location, lambda store: _refill(store, reporter), reporter.progress)
        if repaired or not is_damaged:
            findings.problems += _audit_cache(location, reporter)
    if args.json:
        say_json({**to_builtins(findings), **({"repair": repaired} if args.repair else {})})
    else:
        _show_findings(findings)
        if repaired:
            _show_repair(repaired)
        elif is_damaged:
            say(_REPAIR_HINT)
    return 1 if findings.problems and not args.repair else 0


def _location(directory: str) -> Location:
    if is_store(directory):
        return Location(directory, project_of_store(directory))
    return Location(existing_store(directory), directory)


def _audit_cache(location: Location, reporter: Reporter) -> list[str]:
    if not os.access(location.cache, os.W_OK):
        return []
    problems = []
    with Store(location.project, store=location.store) as store, closing(Cache(location)) as cache:
        for name in ("layers", userns_worker.CACHE_NAME):
            if os.path.isdir(os.path.join(cache.path, name)):
                with closing(Audit(store.graph.trees, cache.path, cache.scratch, name)) as audit:
                    problems += audit.withdraw_wrong(reporter.progress)
    return problems


def _refill(store: Store, reporter: Reporter) -> None:
    """Recover lost file contents from the copies in the cache and in the real directory."""
    import asyncio

    from shepherd.runtime.session import Session

    async def scan() -> None:
        async with Session(store, observer=reporter) as session:
            await session.scan()

    refill_from(store.location.cache, store.graph.objects, reporter.progress)
    try:
        asyncio.run(scan())
    except ShepherdError as error:
        reporter.warn(f"No files were taken from the project. {error}")


def _show_findings(findings: Findings) -> None:
    for problem in findings.problems:
        say(problem)
    found = counted(len(findings.problems), "problem") if findings.problems else "no problems"
    damaged = (
        f" Damaged branches: {', '.join(findings.damaged_branches)}." if findings.damaged_branches else ""
    )
    say(f"Checked {counted(findings.commits, 'commit')}, and found {found}.{damaged}")


def _show_repair(report: Repair) -> None:
    say(f"\nRepaired: saved {counted(report.saved_commits, 'commit')}, and lost {report.lost_commits:,}.")
    if report.rebuilt_commits:
        say(
            f"Of the saved commits, {report.rebuilt_commits:,} kept their events and files but lost their times, "
            "usage and links to other scopes. A task that ran in them may not resume."
        )
    if report.whole_branches:
        say(f"Whole branches: {', '.join(report.whole_branches)}.")
    if report.lost_heads:
        say(f"These branches lost their heads, and are gone by those names: {', '.join(report.lost_heads)}.")
    if report.recovered_branches:
        say(
            f"The lines that no branch led to now end in {', '.join(report.recovered_branches)}. "
            "`shepherd log` shows them, and `shepherd fork` gives any step a name."
        )
    for fate in report.changed_branches:
        say(_described(fate))
    for table, count in report.dropped_rows.items():
        say(f"Lost {count:,} of the {_TABLE_CONTENTS.get(table, table)}.")
    for table in report.incomplete_tables:
        say(f"A lost page may have held {_TABLE_CONTENTS.get(table, table)}.")
    say(f"The damaged database is kept as {report.damaged_file}. Remove it once you are content.")


def _described(fate: BranchRepair) -> str:
    if fate.step is None:
        text = f"{fate.branch} had no whole commit, and is gone."
    else:
        former = "" if fate.former_step is None else f" from step {fate.former_step}"
        text = f"{fate.branch} went back{former} to step {fate.step}."
    if fate.files_in:
        text += f" The files of its step {fate.files_step} are whole, and are now the branch {fate.files_in}."
    return text
