"""`shepherd store`: where stores are, and what becomes of one whose project is gone."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from typing import Any

from shepherd.cli import flags
from shepherd.cli.project import project_directory
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import ShepherdError
from shepherd.sandbox.overlay.removal import remove_with_layers
from shepherd.trace.storage import adoption, datahome, inuse
from shepherd.trace.storage.cache import remove_abandoned, remove_cache
from shepherd.trace.storage.location import STORE_NAME, Location
from shepherd.trace.storage.sizes import disk_use, format_size
from shepherd.trace.storage.tokens import is_token
from shepherd.trace.store import existing_store


def declare_store(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="list the stores in the data home, with their projects"
    )
    parser.add_argument(
        "--adopt",
        metavar="STORE",
        help="give this project a store whose project is gone, or move .shepherd out",
    )
    parser.add_argument("--remove", metavar="STORE", help="remove a store whose project is gone")
    flags.add_json(parser)
    parser.set_defaults(run=store)
    parser.epilog = "Example: shepherd store --all"


def store(args: Namespace) -> None:
    if [args.all, args.remove is not None, args.adopt is not None].count(True) > 1:
        raise ShepherdError("--all, --remove and --adopt do not go together.", hint="Give one of them.")
    if args.all:
        _list(args.json)
    elif args.remove is not None:
        _remove(_named(args.remove), args.json)
    else:
        project = project_directory()
        if args.adopt is not None:
            _adopt(_named(args.adopt), project)
        _show(Location(existing_store(project), project), args.json)


def _named(name: str) -> str:
    if is_token(name) and (stores := datahome.stores_directory()):
        return os.path.join(stores, name)
    return os.path.realpath(name)


def sizes(location: Location) -> dict[str, int]:
    return {
        "trace_bytes": disk_use(location.store, unopened=location.inner_cache),
        "cache_bytes": disk_use(location.cache),
    }


def _show(location: Location, as_json: bool) -> None:
    used = sizes(location)
    if as_json:
        say_json({"project": location.project, "store": location.store, "cache": location.cache, **used})
        return
    say(f"project  {location.project}")
    say(f"store    {location.store} ({format_size(used['trace_bytes'])})")
    say(f"cache    {location.cache} ({format_size(used['cache_bytes'])})")
    if location.store == os.path.join(location.project, STORE_NAME):
        say(
            "The store is inside the project, where `git clean` or `sed` can destroy it. "
            f"`shepherd store --adopt {os.path.relpath(location.store)}` moves it out."
        )


def _described(store: str) -> dict[str, Any]:
    recorded = datahome.recorded_project(store)
    return {
        "store": store,
        "project": recorded.path if recorded else None,
        "gone": datahome.present_project(store) is None,
        "bytes": disk_use(store),
    }


def _list(as_json: bool) -> None:
    rows = sorted(map(_described, datahome.all_stores()), key=lambda row: row["project"] or "")
    if as_json:
        say_json(rows)
        return
    say(f"Stores in {datahome.stores_directory()}:" if rows else "The data home has no stores.")
    for row in rows:
        project = f"{row['project'] or 'an unknown project'}{' (gone)' if row['gone'] else ''}"
        say(f"{os.path.basename(row['store'])}  {format_size(row['bytes']):>10}  {project}")
    if any(row["gone"] for row in rows):
        say(
            "A project that has moved finds its store at its next command. For the others, see --adopt and --remove."
        )


def _remove(store: str, as_json: bool) -> None:
    if store not in datahome.all_stores():
        raise ShepherdError(
            f"{store} is not a store of the data home.", hint="`shepherd store --all` lists those."
        )
    stores = os.path.dirname(store)
    with datahome.locked(stores):
        if project := datahome.present_project(store):
            raise ShepherdError(
                f"That store holds the history of {project}, which is still there, so it was not removed.",
                hint="`shepherd gc` frees space in it.",
            )
        described = _described(store)
        # The store is renamed first, so that a crash cannot leave half of it under its own name.
        leaving = os.path.join(stores, "leaving")
        remove_with_layers(leaving)
        with inuse.exclusive(store):
            os.rename(store, leaving)
        remove_with_layers(leaving)
    remove_abandoned(remove_with_layers)
    if as_json:
        say_json(described)
    else:
        say(f"Removed {store} ({format_size(described['bytes'])}).")


def _adopt(store: str, project: str) -> None:
    if os.environ.get("SHEPHERD_STORE"):
        raise ShepherdError(
            "SHEPHERD_STORE chooses the store, so an adopted one would not be used.", hint="Unset it."
        )
    if store == os.path.join(project, STORE_NAME):
        remove_cache(os.path.join(store, "cache"), remove_with_layers)
    if displaced := adoption.adopt(store, project):
        warn(f"The store that this project had is kept as {displaced}.")
    remove_abandoned(remove_with_layers)
