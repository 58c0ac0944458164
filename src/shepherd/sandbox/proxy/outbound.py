"""The proxy's connections to the outside: straight to a host, or through the proxy that the user's machine uses."""

from __future__ import annotations

import asyncio
import base64
import socket
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import h11

from shepherd.sandbox.proxy.allowlist import Host, is_local, parse_host
from shepherd.sandbox.proxy.peer import Headers, Peer

_CONNECT_SECONDS = 15
_DEFAULT_PORTS = {"http": 80, "https": 443}


async def resolve(host: Host) -> list[Host]:
    found = await asyncio.get_running_loop().getaddrinfo(host.name, host.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(Host(parse_host(str(each[4][0])).name, host.port) for each in found))


async def connect(addresses: list[Host], *, tls: bool = False) -> Peer:
    """A connection to the first of these that takes one."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            streams = await asyncio.open_connection(*addresses[0], ssl=tls or None)
    except OSError:
        if len(addresses) == 1:
            raise
        return await connect(addresses[1:], tls=tls)
    return Peer(*streams, is_client=False)


class Upstream(NamedTuple):
    """A proxy that the user's own variables name. Its login stays outside the sandbox."""

    address: Host
    tls: bool
    headers: Headers

    async def connect(self) -> Peer:
        return await connect([self.address], tls=self.tls)

    async def open_tunnel(self, connection: Peer, to: Host) -> None:
        headers = [(b"Host", str(to).encode()), *self.headers]
        await connection.send(h11.Request(method="CONNECT", target=str(to), headers=headers))
        await connection.send(h11.EndOfMessage())
        status = getattr(await connection.receive(), "status_code", 0)
        if status // 100 != 2:
            raise OSError(f"your machine's own proxy answered with status {status}")


def upstream_for(scheme: str, host: Host) -> Upstream | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY choose for this host, if any."""
    proxies = urllib.request.getproxies()
    setting = proxies.get(scheme) or proxies.get("all")
    if not setting or is_local(host.name) or urllib.request.proxy_bypass(str(host)):
        return None
    try:
        url = urlsplit(setting if "://" in setting else f"http://{setting}")
        default_port = _DEFAULT_PORTS[url.scheme]
        address = Host(parse_host(setting).name, url.port or default_port)
    except (ValueError, KeyError):
        raise OSError("your machine's own proxy setting is not an http:// or https:// URL") from None
    headers = []
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login)))
    return Upstream(address, url.scheme == "https", headers)
