"""The commands that serve the store until they are stopped."""

from __future__ import annotations

from argparse import Namespace

from shepherd.cli.sessions import command, session_for
from shepherd.runtime.desk import Desk


@command
async def mcp(args: Namespace) -> None:
    from shepherd.bridges.mcp import server

    async with session_for(args, create=True) as session:
        await server(Desk(session)).run_stdio_async()
