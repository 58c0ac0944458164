"""The portable backend's helper: a confined supervisor, whose parent kills what is left if the supervisor dies."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from shepherd.sandbox.helper import failure, wire
from shepherd.sandbox.helper.supervisor import Supervisor, kill_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import ReaperPlan

LINUX = sys.platform.startswith("linux")


def main() -> None:
    channel = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        plan: ReaperPlan = wire.receive(channel)
        if LINUX:
            from shepherd.sandbox.helper import landlock, linux

            linux.become_subreaper()
        if supervisor := os.fork():
            while os.WIFSTOPPED(os.waitpid(supervisor, os.WUNTRACED)[1]):  # A command can signal its parent.
                os.kill(supervisor, _signal.SIGCONT)
            kill_all(set())
            return
        if LINUX:
            linux.become_subreaper()
            if plan["confined"]:
                landlock.confine(
                    plan["readable"],
                    plan["writable"],
                    plan["hidden"],
                    sockets=plan["supervisor"]["network"] == "host",
                )
        Supervisor(channel, plan["supervisor"], {}).serve()
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        wire.send(channel, failure.report(error))
    finally:
        os._exit(0)
