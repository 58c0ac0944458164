"""`sp.open`."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, get_args

from shepherd.engine.options import combine
from shepherd.engine.scheduler import InContext
from shepherd.errors import InvalidValue
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime.scope import Scope, scope_of
from shepherd.runtime.session import Session
from shepherd.sandbox.backends import chosen
from shepherd.sandbox.config import Network, Processes
from shepherd.sandbox.devices import checked_devices
from shepherd.sandbox.images.source import ImageLike, as_image
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.proxy.allowlist import checked_hosts
from shepherd.trace.branches import check_name
from shepherd.trace.directory import aliases
from shepherd.trace.layout import PathLike
from shepherd.trace.store import Store
from shepherd.workspace.resources import split_variables


@asynccontextmanager
async def open(
    path: PathLike | None = ".",
    *,
    branch: str | None = None,
    model: ModelLike | None = None,
    image: ImageLike | None = None,
    network: Network = False,
    env: Mapping[str, str] | None = None,
    backend: str = "auto",
    store: PathLike | None = None,
    limits: Limits | None = None,
    secrets: Mapping[str, str] | None = None,
    processes: Processes = "keep",
    devices: Sequence[PathLike] = (),
    allow: Sequence[str] | None = None,
    effort: str | None = None,
    extra: dict[str, Any] | None = None,
) -> AsyncIterator[Scope]:
    """A scope on the branch of that name, or on a new branch whose first commit is the directory as it is.

    With `image`, the whole root is the branch, and the directory appears at its working directory unless `path` is
    None. Leaving the block stops every process that it started. Branches stay in the store.
    Commands get the variables in `env` and in `secrets`, and the latter are never recorded. Background processes
    come back in a fork with their memory, or with `processes="restart"` start again. `devices` are passed in.
    Commands reach the hosts in `allow` over HTTP and HTTPS. The branch keeps those, until it is given an empty list.
    It also keeps `effort` and `extra`, which are for the model calls whose task sets none.
    """
    image = None if image is None else as_image(image)
    if path is None and image is None and branch is None:
        raise InvalidValue(
            "With no path there is nothing to open.", hint="Give a directory, an image or a branch."
        )
    if branch is not None:
        check_name(branch)
    registry.check(model)
    options = combine({}, {"effort": effort, "extra": extra})
    backend = chosen(backend, network)
    if not isinstance(limits, Limits | None):
        raise InvalidValue(f"limits cannot be {limits!r}.", hint="Give an sp.Limits.")
    if processes not in get_args(Processes):
        raise InvalidValue(f"processes cannot be {processes!r}.", hint='Use "keep" or "restart".')
    passed, hosts = checked_devices(devices), checked_hosts(allow, network)
    split_variables(env or {}, secrets or {})
    aliases.note(os.fsdecode(path or "."))
    opened = Store("." if path is None else path, store=store, create=True)
    async with Session(
        opened,
        network=network,
        allow=hosts,
        env=env,
        secrets=secrets,
        backend=backend,
        limits=limits,
        processes=processes,
        devices=passed,
    ) as session:
        with InContext(None):
            live = await session.open(branch, model, image, project=path is not None)
            live.set_options(options)
            await live.backend()
        yield scope_of(live)
