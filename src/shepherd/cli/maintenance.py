"""`shepherd gc`: freeing the space of a store and its cache."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from glob import escape, glob

from msgspec import structs

from shepherd.cli import flags
from shepherd.cli.printers import Reporter
from shepherd.cli.project import open_store
from shepherd.cli.stores import sizes
from shepherd.cli.terminal import say, say_json
from shepherd.sandbox.overlay import checkpoint_cache, userns_worker
from shepherd.sandbox.overlay.layer_cache import LayerCache, cache_limit
from shepherd.sandbox.overlay.ownership import subordinate_ids
from shepherd.sandbox.overlay.removal import remove_with_layers
from shepherd.trace.storage.cache import Cache, forget_imports, remove_abandoned, remove_cache, remove_unused
from shepherd.trace.storage.gc import collect
from shepherd.trace.storage.location import Location
from shepherd.trace.storage.sizes import format_size
from shepherd.trace.store import Store


def _evict_mapped(store: Store, cache: Cache, limit: int) -> None:
    """The layers of images that belong to subordinate ids, those of earlier boots included."""
    if glob(f"{escape(os.path.dirname(cache.path))}/*/{userns_worker.CACHE_NAME}") and (
        ids := subordinate_ids()
    ):
        with closing(userns_worker.MappedLayers(store, cache.path, cache.scratch, ids)) as layers:
            layers.evict(limit)


def _tidy_caches(location: Location) -> None:
    """Remove caches that no store uses. Opening a cache does so too, but leaves the layers of subordinate ids."""
    remove_abandoned(remove_with_layers)
    if location.cache != location.inner_cache:
        remove_cache(location.inner_cache, remove_with_layers)


def declare_gc(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--grace",
        metavar="TIME",
        type=flags.duration,
        default="14d",
        help="spare what was made or dropped this recently (default: 14d)",
    )
    parser.add_argument("--cache", action="store_true", help="empty the cache too; it is rebuilt as needed")
    parser.add_argument("--dry-run", action="store_true", help="only report")
    flags.add_json(parser)
    parser.set_defaults(run=gc)
    parser.epilog = "Example: shepherd gc --grace 2d"


def gc(args: Namespace) -> None:
    with open_store() as store, closing(Reporter()) as reporter:
        if not args.dry_run:
            forget_imports(store.location)
        pruned = collect(store, args.grace, reporter.progress, dry_run=args.dry_run)
        if not args.dry_run:
            with (
                closing(Cache(store.location)) as cache,
                closing(LayerCache(cache.path, cache.scratch)) as layer_cache,
            ):
                limit = 0 if args.cache or pruned.commits else cache_limit()
                layer_cache.evict(limit)
                _evict_mapped(store, cache, limit)
                checkpoint_cache.evict(
                    cache.path,
                    0 if args.cache else checkpoint_cache.checkpoint_limit(),
                    checkpoint_cache.at_heads(store),
                )
                with suppress(FileNotFoundError):
                    remove_unused(os.path.join(cache.path, "pool"))
            _tidy_caches(store.location)
    used = sizes(store.location)
    if args.json:
        say_json({**structs.asdict(pruned), **used})
        return
    verb = "Would prune" if args.dry_run else "Pruned"
    say(f"{verb} {pruned.commits:,} commits and {pruned.objects:,} objects ({format_size(pruned.size)}).")
    trace, cached = format_size(used["trace_bytes"]), format_size(used["cache_bytes"])
    say(f"The trace takes {trace}, and the cache of its files {cached}.")
