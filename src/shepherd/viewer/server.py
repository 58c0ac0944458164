"""The page's server. It listens on loopback alone, and answers only its own page, by the token in the printed link."""

from __future__ import annotations

import asyncio
import inspect
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, get_type_hints

import msgspec
from aiohttp import web

from shepherd.errors import ShepherdError
from shepherd.models.registry import ModelLike
from shepherd.runtime.leases import BranchLeases
from shepherd.trace import codec
from shepherd.viewer.actions import Actions
from shepherd.viewer.blame import Blame
from shepherd.viewer.branch_status import BranchStatus
from shepherd.viewer.changes import Changes
from shepherd.viewer.details import Details
from shepherd.viewer.evaluations import Evaluations
from shepherd.viewer.outline import Json, Outline
from shepherd.viewer.page import document
from shepherd.viewer.turns import Logs, Turns

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "strict-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK = ("127.0.0.1", "localhost")


def _reply(status: int, value: object) -> web.Response:
    return web.Response(
        status=status, body=codec.encode(value), content_type="application/json", headers=_HEADERS
    )


class _Server:
    def __init__(self, leases: BranchLeases, model: ModelLike | None) -> None:
        self.token = secrets.token_urlsafe(24)
        self.actions = actions = Actions(leases, model)
        self._outline, self._project = Outline(leases.store), leases.store.graph.layout.project
        self._statuses = statuses = BranchStatus(leases.store)
        graph, changes = leases.store.graph, Changes(leases, actions)
        outline, details, logs = self._outline, Details(leases.store), Logs(graph)
        self._logs, self._refs = logs, leases.store.refs
        turns, blame = Turns(graph, logs, outline), Blame(graph, logs)
        reading: list[Callable[..., Any]] = [
            self.overview,
            outline.steps,
            outline.locate,
            outline.marks,
            outline.search,
            details.commit,
            details.text,
            details.total,
            details.status,
            details.conversation,
            details.changes,
            details.compare,
            details.directory,
            details.file,
            details.image,
            details.candidates,
            turns.layout,
            turns.rows,
            turns.row,
            blame.entry,
            blame.versions,
            blame.blame,
            statuses.branch_status,
            statuses.former_heads,
            Evaluations(leases.store).evaluations,
        ]
        writing: list[Callable[..., Any]] = [
            actions.fork,
            actions.resume,
            actions.stop,
            changes.preview,
            changes.confirm,
        ]
        self._routes = {
            (method, f"/api/{each.__name__}"): each
            for method, group in (("GET", reading), ("POST", writing))
            for each in group
        }

    def read_ahead(self) -> None:
        """Read the log that the page opens on, while the browser loads the page."""
        with suppress(ShepherdError, ValueError):
            self._logs.get(max(branch.head for branch in self._refs.all()))

    def overview(self) -> Json:
        return {
            "project": self._project,
            "lanes": self._outline.lanes(),
            "errors": self._statuses.errors(),
            **self.actions.jobs(),
        }

    def _refusal(self, request: web.BaseRequest) -> web.Response | None:
        """The reply that refuses a request from another host or origin, or one without the token.

        Host may have any port, since a tunnel can change it. A name other than loopback's means DNS rebinding.
        """
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        name, _, port = host.partition(":")
        if name not in _LOOPBACK or not (port or "0").isdecimal() or origin not in (None, f"http://{host}"):
            return _reply(403, {"error": "This page answers only on loopback, and only to itself."})
        given = request.headers.get("Authorization", "").removeprefix("Bearer ") or request.query.get(
            "token", ""
        )
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            return _reply(
                401, {"error": "The token is missing or old. Open the link that `shepherd ui` printed."}
            )
        return None

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if (refusal := self._refusal(request)) is not None:
            return refusal
        if (request.method, request.path) == ("GET", "/"):
            return web.Response(body=document(), content_type="text/html", charset="utf-8", headers=_HEADERS)
        if (route := self._routes.get((request.method, request.path))) is None:
            return _reply(404, {"error": f"There is nothing at {request.method} {request.path}."})
        try:
            given = codec.decode(await request.read()) if request.method == "POST" else request.query
            kinds = get_type_hints(route)
            arguments = {
                name: msgspec.convert(given[name], kinds[name], strict=False)
                for name in given
                if name != "token"
            }
            if inspect.iscoroutinefunction(route):
                return _reply(200, await route(**arguments))
            return await asyncio.to_thread(lambda: _reply(200, route(**arguments)))
        except ShepherdError as error:
            return _reply(409, {"error": str(error)})
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            return _reply(
                400,
                {"error": f"The request cannot be used ({type(error).__name__}: {error}). Reload the page."},
            )


@asynccontextmanager
async def serving(leases: BranchLeases, port: int = 0, model: ModelLike | None = None) -> AsyncIterator[str]:
    """Serve the page, and yield its link. On leaving, runs that the page started are stopped, and stay resumable."""
    server = _Server(leases, model)
    runner = web.ServerRunner(web.Server(server.handle, access_log=None), shutdown_timeout=1)
    await runner.setup()
    reading = asyncio.create_task(asyncio.to_thread(server.read_ahead))
    try:
        try:
            await web.TCPSite(runner, _LOOPBACK[0], port).start()
        except (OSError, OverflowError) as error:
            raise ShepherdError(
                f"Cannot listen on port {port} ({error}).", hint="Give another, or leave --port out."
            ) from None
        yield f"http://{_LOOPBACK[0]}:{runner.addresses[0][1]}/?token={server.token}"
    finally:
        await runner.cleanup()
        await reading
        await server.actions.close()
