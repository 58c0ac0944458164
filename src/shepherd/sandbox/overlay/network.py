"""Outbound connections for one sandbox, through slirp4netns. The host's loopback stays closed."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.threads import in_thread

RESOLVER = b"nameserver 10.0.2.3\n"
_HOST_NETWORK_HINT = (
    "or name the hosts that are needed with allow= (--allow HOST), "
    'or share the host\'s whole network with network="host" (--host-network)'
)


def program() -> str:
    if (path := shutil.which("slirp4netns")) is None:
        raise SandboxUnavailable(
            "Outbound access needs slirp4netns.", hint=f"Install it, {_HOST_NETWORK_HINT}."
        )
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise SandboxUnavailable(
            "Outbound access needs /dev/net/tun.", hint=f"Have it made usable by all, {_HOST_NETWORK_HINT}."
        )
    return path


@asynccontextmanager
async def outbound(pid: int) -> AsyncIterator[None]:
    """Relay the connections of the sandbox that holds the process `pid`.

    The relay ends when its socket closes, so it dies with this process.
    """
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            fd = theirs.fileno()
            options = ["--configure", "--mtu=65520", "--disable-host-loopback", f"--exit-fd={fd}"]
            relay = subprocess.Popen(
                [program(), *options, "--ready-fd=1", str(pid), "tap0"],
                stdin=subprocess.DEVNULL,
                stdout=fd,
                stderr=log,
                pass_fds=[fd],
                env={},
                start_new_session=True,
            )
        try:
            ours.setblocking(False)
            output = b""
            while output.rpartition(b"\n")[2] != b"1":  # After any other lines, "1" says that it is ready.
                if not (more := await asyncio.get_running_loop().sock_recv(ours, 4096)):
                    reason = os.pread(log.fileno(), 500, 0).decode(errors="replace").strip()
                    raise SandboxUnavailable(
                        f"slirp4netns failed ({reason}).", hint=f"Mend that, {_HOST_NETWORK_HINT}."
                    )
                output += more
            yield
        finally:
            relay.kill()
            await in_thread(lambda _: relay.wait())
