"""The hosts that a sandbox may reach: reading them as users write them, and matching a connection against them."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from shepherd.errors import InvalidValue

PROXY_PORT = 47801
"""The proxy's port on the sandbox's loopback. It is fixed, since a restored process keeps its variables."""
_OWN_PORTS = (47800, PROXY_PORT)
"""The ports of the model gateway and of the proxy."""
_OWN_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
"""The names by which a command means the sandbox itself, so that it connects without the proxy."""
_NAME = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")


class Host(NamedTuple):
    """A host in its one spelling. In an allowlist, the name may be a wildcard, and no port means any."""

    name: str
    port: int | None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return name if self.port is None else f"{name}:{self.port}"

    def covers(self, wanted: Host) -> bool:
        if self.port not in (None, wanted.port):
            return False
        if self.name.startswith("*"):
            return wanted.name.endswith(self.name[1:]) and not is_local(wanted.name)
        return wanted.name == self.name or (self.name == "localhost" and wanted.name in ("127.0.0.1", "::1"))


def _address(name: str) -> IPv4Address | IPv6Address | None:
    """The address that a name spells, in any of the forms that a resolver takes, such as 127.1."""
    with suppress(ValueError):
        address = ip_address(name)
        return getattr(address, "ipv4_mapped", None) or address
    with suppress(OSError):
        return IPv4Address(socket.inet_aton(name))
    return None


def is_local(name: str) -> bool:
    """Whether this names the user's own machine or its link, where services trust whoever can connect."""
    if address := _address(name):
        return address.is_loopback or address.is_link_local or address.is_unspecified
    return name.rpartition(".")[2] == "localhost"


def parse_host(text: str) -> Host:
    """Read a name, an address or a URL, with or without a port. Raises ValueError if it is none of these."""
    if "://" not in text:
        text = f"//[{text}]" if text.count(":") > 1 and "[" not in text and "@" not in text else f"//{text}"
    url = urlsplit(text)
    name = (url.hostname or "").removesuffix(".").encode("idna").decode()
    if url.port == 0 or (not url.scheme and url.path[1:].isdecimal()):  # The second is a range: 10.0.0.0/8.
        raise ValueError(text)
    if address := _address(name):
        return Host(str(address), url.port)
    if not _NAME.fullmatch(name):
        raise ValueError(text)
    return Host(name, url.port)


def _checked_host(text: str) -> Host:
    try:
        host = parse_host(text)
    except ValueError:
        raise InvalidValue(
            f"{text.rpartition('@')[2]!r} is not a host to allow.",
            hint="Write it as in example.com, example.com:8443, '*.example.com' or https://example.com/.",
        ) from None
    if host.name in _OWN_HOSTS and (host.port is None or host.name in ("::1", "0.0.0.0")):
        raise InvalidValue(
            f"{host} cannot be allowed, since the sandbox has a loopback of its own.",
            hint="Name one port of your machine, as in localhost:8080 or 127.0.0.1:8080.",
        )
    if host.name in _OWN_HOSTS and host.port in _OWN_PORTS:
        raise InvalidValue(f"The sandbox needs port {host.port} itself.", hint="Serve on another port.")
    return host


def checked_hosts(allow: Iterable[str] | None, network: object = False) -> tuple[str, ...] | None:
    """What the user gave as `allow`, with each host in its one spelling. Commas or spaces may separate hosts."""
    if allow is None:
        return None
    given = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    if not all(isinstance(each, str) and each.strip(", ") for each in given):
        raise InvalidValue(
            "Each host to allow must be text, and not empty.", hint="Give one such as example.com."
        )
    hosts = {str(_checked_host(word)) for each in given for word in each.replace(",", " ").split()}
    if hosts and network:
        raise InvalidValue(
            "Allowed hosts would limit nothing while the whole network is on.",
            hint="Give either allow (--allow) or network (--network, --host-network).",
        )
    return tuple(sorted(hosts))


def proxy_variables() -> dict[str, str]:
    """What points a command's programs at the proxy. Some read the names in one case only."""
    url = f"http://127.0.0.1:{PROXY_PORT}"
    lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(_OWN_HOSTS)}
    return {**lower, **{name.upper(): value for name, value in lower.items()}}


class Allowlist:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = [parse_host(each) for each in hosts]
        self.forwarded = {host.port: host for host in self._hosts if host.port and host.name in _OWN_HOSTS}
        """The allowed ports of the user's loopback. Commands use no proxy for those, so each is forwarded."""

    def __contains__(self, wanted: Host) -> bool:
        return any(host.covers(wanted) for host in self._hosts)

    def may_lead_to(self, address: Host) -> bool:
        """Whether an allowed name may resolve to this address. A local one has to be allowed itself."""
        return not is_local(address.name) or address in self
