"""What the commands that write have in common: a session on the project, stopped cleanly by a signal."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, redirect_stdout
from functools import wraps
from typing import TYPE_CHECKING, Any

from shepherd.cli.printers import Reporter
from shepherd.cli.project import open_store
from shepherd.errors import ShepherdError
from shepherd.models import registry
from shepherd.runtime.session import Session
from shepherd.sandbox import backends
from shepherd.sandbox.devices import checked_devices
from shepherd.sandbox.images.source import Image, parse_map
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.proxy.allowlist import checked_hosts
from shepherd.trace.storage.sizes import parse_size
from shepherd.trace.store import Store
from shepherd.workspace.branch import LiveBranch

if TYPE_CHECKING:
    from shepherd.runtime.executor import Executor


def command(
    work: Callable[[Namespace], Coroutine[Any, Any, int | None]],
) -> Callable[[Namespace], int | None]:
    """Run an async command. Ctrl-C, SIGTERM and SIGHUP cancel it, which leaves its tasks resumable."""

    @wraps(work)
    def run(args: Namespace) -> int | None:
        async def main() -> int | None:
            task = asyncio.current_task()
            assert task is not None
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            return await work(args)

        try:
            return asyncio.run(main())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None

    return run


def _variables(given: list[str]) -> dict[str, str]:
    found = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not equals and name not in os.environ:
            raise ShepherdError(
                f"There is no variable {name} to pass on.", hint=f"Export it, or write --env {name}=VALUE."
            )
        found[name] = value if equals else os.environ[name]
    return found


def _limits(given: list[str]) -> Limits:
    pairs = {name.replace("-", "_"): value for name, _, value in (each.partition("=") for each in given)}
    if unknown := pairs.keys() - set(Limits.__struct_fields__):
        raise ShepherdError(
            f"There is no limit {unknown.pop()}. The limits are: {', '.join(Limits.__struct_fields__)}."
        )
    return Limits(**{name: parse_size(value) for name, value in pairs.items()})


def _allowed(args: Namespace) -> list[str] | None:
    hosts: list[str] | None = getattr(args, "allow", None)
    if not getattr(args, "no_allow", False):
        return hosts
    if hosts:
        raise ShepherdError("--allow and --no-allow contradict each other.", hint="Give one at a time.")
    return []


def sandbox_settings(args: Namespace) -> dict[str, Any]:
    network = getattr(args, "network", False)
    return {
        "network": network,
        "allow": checked_hosts(_allowed(args), network),
        "env": _variables(getattr(args, "env", [])),
        "secrets": _variables(getattr(args, "secret", [])),
        "backend": backends.chosen(getattr(args, "backend", "auto"), network),
        "limits": _limits(getattr(args, "limit", [])),
        "processes": getattr(args, "processes", "keep"),
        "devices": checked_devices(getattr(args, "pass_device", [])),
    }


@asynccontextmanager
async def session_for(
    args: Namespace, reporter: Reporter | None = None, *, create: bool = False, store: Store | None = None
) -> AsyncIterator[Session]:
    settings = sandbox_settings(args)
    registry.check(getattr(args, "model", None))
    reporter = reporter or Reporter()
    try:
        async with Session(store or open_store(create=create), observer=reporter, **settings) as session:
            yield session
    finally:
        reporter.clear()


@asynccontextmanager
async def executor_for(args: Namespace) -> AsyncIterator[Executor]:
    if args.ray is None:
        from shepherd.runtime.executor import Executor

        async with Executor(args.jobs) as executor:
            yield executor
        return
    from shepherd.bridges.ray import RayExecutor

    with redirect_stdout(sys.stderr):  # Ray prints notices, such as of a dead node, on standard output.
        async with RayExecutor(args.ray, args.jobs) as executor:
            yield executor


def image_of(args: Namespace) -> Image | None:
    if args.image is None and (args.no_project or args.image_map):
        raise ShepherdError("--no-project and --image-map are about an image.", hint="Name one with --image.")
    return None if args.image is None else Image(args.image, map=parse_map(args.image_map))


def reopen(session: Session, name: str, model: str | None = None) -> LiveBranch:
    return session.reopen(session.store.branch(name), model)
