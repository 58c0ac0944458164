"""A helper's failures, with the step that failed."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import Failed, Step


class StepError(OSError):
    """An OSError in a step that has a remedy of its own."""

    def __init__(self, step: Step, code: int | None, reason: str | None, attempt: str) -> None:
        super().__init__(code, reason, attempt)
        self.step: Step = step


def report(error: OSError) -> Failed:
    return {
        "op": "failed",
        "step": error.step if isinstance(error, StepError) else "other",
        "errno": error.errno or 0,
        "reason": str(error.strerror),
        "attempt": str(error.filename or "system call"),
    }
