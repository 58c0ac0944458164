"""How long to wait before a failed call is tried again."""

from __future__ import annotations

import random
from collections import Counter

from shepherd.models.faults import Fault

TRIES = {"busy": 30, "unavailable": 5, "cut": 3}
"""The most tries for each kind of fault. A reply that was cut is paid for, and one that never began is not."""
_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0


class Backoff:
    """The waits of one call, which take `seconds` at most."""

    def __init__(self, seconds: float) -> None:
        self.waited = 0.0
        self._seconds = seconds
        self._failures = Counter[str]()

    @property
    def tries(self) -> int:
        return self._failures.total()

    def after(self, fault: Fault) -> float | None:
        """The seconds to wait, or None to give up. They grow from what the server asks for, if it does."""
        kind = "busy" if fault.is_busy else "cut" if fault.status == 200 else "unavailable"
        self._failures[kind] += 1
        count, asked, left = self._failures[kind], fault.retry_after, self._seconds - self.waited
        if not (fault.is_busy or fault.is_transient) or count >= TRIES[kind] or left <= asked:
            return None
        grown = asked * count if asked else _FIRST_SECONDS * 2 ** (count - 1)
        spread = random.uniform(1, 1.2)  # Forks that were refused together do not come back together.
        seconds = min(max(asked, min(grown, _LONGEST_SECONDS)) * spread, left)
        self.waited += seconds
        return seconds
