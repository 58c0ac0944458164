"""Starting the Python processes that help a sandbox. This imports little, so that the command line can use it first."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from shepherd.sandbox.helper import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import IdMap

Started = tuple[subprocess.Popen[bytes], socket.socket]
"""A process, and a socket to its standard input."""

_ahead: list[Started] = []


def start_python(arguments: list[str], kept: tuple[str, ...]) -> Started:
    """Start an interpreter with only the `kept` variables."""
    ours, theirs = socket.socketpair()
    with theirs, ExitStack() as on_failure:
        on_failure.callback(ours.close)
        process = subprocess.Popen(
            [sys.executable, "-I", "-X", "utf8", *arguments],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in kept if name in os.environ},
            start_new_session=True,
        )
        on_failure.pop_all()
    return process, ours


def _code_to_run(module: str) -> str:
    source = __file__.rsplit("/", 3)[0]
    return (
        f"import sys; sys.path.append({source!a}); from shepherd.sandbox.helper.{module} import main; main()"
    )


def start_helper(module: str) -> Started:
    """Run `main` of one of the helper's modules, with none of this process's environment."""
    return start_python(["-S", "-c", _code_to_run(module)], kept=("LD_LIBRARY_PATH",))


def start_zygote(ids: IdMap | None) -> Started:
    """A zygote in its user namespace, which waits for its plan."""
    if ids is None and _ahead:
        return _ahead.pop()
    process, connection = start_helper("ids")
    with suppress(ConnectionError):
        connection.sendall(wire.pack({"op": "enter_ids", "ids": ids, "then": _code_to_run("zygote")}))
    return process, connection


class ZygoteAhead:
    """Within the block, a zygote for the host's system gets ready on another core, for whoever first needs one."""

    def __enter__(self) -> None:
        with suppress(OSError):  # Whoever needs it tries again, and explains the failure.
            if sys.platform.startswith("linux") and os.environ.get("SHEPHERD_BACKEND") != "portable":
                _ahead.append(start_zygote(None))

    def __exit__(self, *exception: object) -> None:
        while _ahead:
            process, connection = _ahead.pop()
            connection.close()
            process.kill()
            process.wait()
