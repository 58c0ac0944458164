"""Why a process cannot be kept."""

from __future__ import annotations


class Refusal(Exception):
    """Its text completes a sentence about the process for the user, such as "it has a netlink socket"."""

    pid = 0
    """The process at fault, or 0 if the refusal concerns all."""


class Blame:
    """Within the block, a refusal or a failed system call is put down to this process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Refusal):
            error.pid = error.pid or self._pid
        elif isinstance(error, Exception):  # Whatever a process has set up, it must not end the helper.
            refusal = Refusal(explain(error))
            refusal.pid = self._pid
            raise refusal from error


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'a system call'} failed: {error.strerror}"
    return str(error) if isinstance(error, Refusal) else f"its state is not understood ({error!r})"
