"""One sandbox's HTTP proxy, and its forwarded ports.

HTTPS passes through a CONNECT tunnel, unread. Plain HTTP is relayed one request to a connection, so that the host of
every request is checked.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from contextvars import Context
from functools import partial
from urllib.parse import urlsplit

import h11

from shepherd.sandbox.channel import Channel
from shepherd.sandbox.protocol import Job
from shepherd.sandbox.proxy import outbound
from shepherd.sandbox.proxy.allowlist import PROXY_PORT, Allowlist, Host, is_local, parse_host
from shepherd.sandbox.proxy.peer import BROKEN, Peer, both_ways, for_next_hop, tunnel

_MOST_CONNECTIONS = 256
"""On one port at a time. Each takes two of this process's descriptors, so more are turned away."""
_MOST_REFUSALS = 50
"""The hosts that are reported for one command, which might otherwise fill the trace."""
Handler = Callable[[Peer], Awaitable[None]]


class _Rejected(Exception):
    """The proxy's own answer to a request."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Proxy:
    def __init__(self, hosts: tuple[str, ...], warn: Callable[[str], None]) -> None:
        self._allowlist = Allowlist(hosts)
        self._warn = warn
        self.blocked = False
        """As `Job.block_egress`."""
        self.refusals: dict[Host, str] = {}
        """The hosts that were refused since the last command ended, each with the reason."""
        self._record: Callable[[str], None] | None = None

    @contextmanager
    def during(self, job: Job) -> Iterator[None]:
        """Around a command. What background processes were refused before it is recorded first."""
        self.blocked, self._record = job.block_egress, job.on_refusal
        try:
            if self._record:
                for host in self.refusals:
                    self._record(str(host))
            yield
        finally:
            self._record, self.refusals = None, {}

    @asynccontextmanager
    async def serving(self, channel: Channel) -> AsyncIterator[None]:
        """Serve on the loopback of the sandbox whose helper is at `channel`."""
        handlers: dict[int, Handler] = {PROXY_PORT: self._answer}
        handlers |= {port: partial(self._forward, host) for port, host in self._allowlist.forwarded.items()}
        with ExitStack() as exits:
            listeners = {
                exits.enter_context(await channel.listener(port)): handlers[port] for port in handlers
            }
            # The proxy outlasts the step that starts it, so it takes none of that step's context.
            tasks = [asyncio.create_task(_serve(*each), context=Context()) for each in listeners.items()]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _forward(self, host: Host, client: Peer) -> None:
        if not self.blocked:
            with closing(await outbound.connect(await outbound.resolve(host))) as server:
                await tunnel(client, server)

    async def _answer(self, client: Peer) -> None:
        if not isinstance(request := await client.receive(), h11.Request):
            return
        try:
            host = self._checked(_host_of(request))
            try:
                await (self._tunnel if request.method == b"CONNECT" else self._relay)(client, request, host)
            except BROKEN as error:
                raise _Rejected(502, f"{host} cannot be reached: {str(error) or 'it timed out'}") from error
        except _Rejected as rejection:
            await _reject(client, request, rejection)

    def _checked(self, host: Host) -> Host:
        if self.blocked:
            raise _Rejected(403, "The network is closed while commands run a second time")
        if host not in self._allowlist:
            needed = host if is_local(host.name) else Host(host.name, None)
            raise self._refusal(host, f"{host} is not an allowed host. To allow it, add --allow {needed}")
        return host

    def _refusal(self, host: Host, reason: str) -> _Rejected:
        if host not in self.refusals and len(self.refusals) < _MOST_REFUSALS:
            self.refusals[host] = reason
            if self._record:
                self._record(str(host))
            # Apart from this request, which has to be answered even where warnings are errors.
            asyncio.get_running_loop().call_soon(self._warn, f"A connection was refused: {reason}")
        return _Rejected(403, reason)

    async def _connect(self, host: Host) -> Peer:
        """The addresses that are checked are those connected to, so a second look-up cannot change them."""
        addresses = await outbound.resolve(host)
        if permitted := list(filter(self._allowlist.may_lead_to, addresses)):
            return await outbound.connect(permitted)
        raise self._refusal(
            host, f"{host} leads to the local address {addresses[0]}, which is not allowed itself"
        )

    async def _tunnel(self, client: Peer, request: h11.Request, host: Host) -> None:
        await client.receive()  # The end of the request.
        upstream = outbound.upstream_for("https", host)
        with closing(await (upstream.connect() if upstream else self._connect(host))) as server:
            if upstream:
                await upstream.open_tunnel(server, host)
            await client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
            await tunnel(client, server)

    async def _relay(self, client: Peer, request: h11.Request, host: Host) -> None:
        url, upstream = urlsplit(request.target), outbound.upstream_for("http", host)
        authority = str(host).removesuffix(":80").encode()
        target = request.target.partition(b"://")[2].removeprefix(url.netloc)
        target = target if target.startswith(b"/") else b"/" + target
        kept = (each for each in request.headers.raw_items() if each[0].lower() != b"host")
        headers = [(b"Host", authority), *for_next_hop(kept)]
        if upstream:
            target, headers = b"http://" + authority + target, headers + upstream.headers
        with closing(await (upstream.connect() if upstream else self._connect(host))) as server:
            await server.send(h11.Request(method=request.method, target=target, headers=headers))
            await both_ways(client.copy_body(server), server.copy_response(client))


def _host_of(request: h11.Request) -> Host:
    is_tunnel = request.method == b"CONNECT"
    with suppress(ValueError):
        host = parse_host(request.target.decode())
        if "*" not in host.name and (is_tunnel or request.target.lower().startswith(b"http://")):
            return Host(host.name, host.port or (443 if is_tunnel else 80))
    raise _Rejected(400, "This is a proxy, which takes an http:// URL or a CONNECT")


async def _reject(client: Peer, request: h11.Request, rejection: _Rejected) -> None:
    """The reason goes in the status line too, which is all that most clients show of a failed CONNECT."""
    reason = f"Shepherd: {' '.join(str(rejection).split())}".encode("ascii", "replace")
    headers = for_next_hop([(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % (len(reason) + 1))])
    await client.send(h11.Response(status_code=rejection.status, headers=headers, reason=reason))
    if request.method != b"HEAD":
        await client.send(h11.Data(reason + b"\n"))


async def _serve(listener: socket.socket, handler: Handler) -> None:
    """Handle each connection to the listener. Cancelling this closes them all."""
    connections: set[asyncio.Task[None]] = set()

    async def handle(client: Peer) -> None:
        with suppress(*BROKEN):
            await handler(client)
            await client.flush()

    def start(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Peer(reader, writer, is_client=True)
        if len(connections) >= _MOST_CONNECTIONS:
            client.close()
            return
        connections.add(task := asyncio.create_task(handle(client)))
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: client.close())

    try:
        with closing(await asyncio.start_server(start, sock=listener)):
            await asyncio.Future()
    finally:
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
