"""Keeping commands that run a second time from repeating what they did over the network.

The block guards against accidents, not against a program that tries to get past: the user has allowed the network.
"""

from __future__ import annotations

import _socket
import errno
import sys

from shepherd.sandbox.helper import processes, seccomp_notify

_IPV4_IN_IPV6_PREFIX = bytes(10) + b"\xff\xff"


class EgressBlock:
    """While `active`, a connection may lead only to the sandbox's own servers, which include `port`."""

    def __init__(self, *, own_loopback: bool) -> None:
        self.active = True
        self.port = 0
        self._own_loopback = own_loopback

    def check(self, pid: int, _: int, arguments: list[int]) -> int | None:
        """The handler of `connect`, whose second argument points to a `sockaddr_in` or a `sockaddr_in6`."""
        if not self.active:
            return None
        address = seccomp_notify.read_memory(pid, arguments[1], 24)
        family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")
        if family not in (_socket.AF_INET, _socket.AF_INET6):
            return None
        host = address[4:8] if family == _socket.AF_INET else address[8:24].removeprefix(_IPV4_IN_IPV6_PREFIX)
        is_local = int.from_bytes(host, "big") <= 1 or (len(host) == 4 and host[0] == 127)
        if is_local and (self._own_loopback or port == self.port or port in _own_ports()):
            return None
        return errno.ENETUNREACH


def _own_ports() -> list[int]:
    return [port for info in processes.describe(processes.descendants(set())) for port in info["ports"]]
