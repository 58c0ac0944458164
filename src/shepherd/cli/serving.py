"""The commands that serve the store until they are stopped."""

from __future__ import annotations

import asyncio
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from shepherd.cli import demo, flags
from shepherd.cli.project import has_store
from shepherd.cli.sessions import command, session_for
from shepherd.cli.terminal import warn
from shepherd.runtime.leases import BranchLeases
from shepherd.trace.storage.location import STORE_NAME
from shepherd.trace.store import Store


def declare_mcp(parser: ArgumentParser) -> None:
    flags.add_sandbox(parser)
    parser.set_defaults(run=mcp)
    parser.epilog = "Example: shepherd mcp --allow example.com"


@command
async def mcp(args: Namespace) -> None:
    from shepherd.bridges.mcp import serve

    async with session_for(args, create=True) as session:
        await serve(BranchLeases(session))


def declare_ui(parser: ArgumentParser) -> None:
    parser.add_argument("--port", metavar="N", type=flags.count, default=0, help="default: any free one")
    parser.add_argument("--open", action="store_true", help="open the link in a browser too")
    flags.add_sandbox(parser)
    parser.set_defaults(run=ui)
    parser.epilog = "Example: shepherd ui --open"


@command
async def ui(args: Namespace) -> None:
    from shepherd.viewer.server import serving

    store = None
    if not has_store() and (latest := demo.latest()):
        warn("This directory has no store, so this is the last demo's.")
        store = Store(latest, store=latest / STORE_NAME)
    async with session_for(args, store=store) as session:
        is_demo = session.store.graph.annotations(1).get(demo.LABEL)
        async with serving(BranchLeases(session), args.port, demo.MODEL if is_demo else None) as link:
            print(link, flush=True)
            warn(
                "Open that link. Anyone who has it can run commands in your sandboxes. Ctrl-C stops the server."
            )
            if args.open:
                await asyncio.to_thread(webbrowser.open, link)
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
