"""Work that is done a moment after it is asked for, once for all the requests of that moment."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 10.0


class DelayedCall:
    """Its thread stays for the next request, since starting one would add a tenth to the time of a fork."""

    def __init__(self, work: Callable[[], None], delay: float) -> None:
        self._work, self._delay = work, delay
        self._lock = threading.Lock()
        self._is_due = False
        self._requests: SimpleQueue[bool] | None = None
        """What the thread waits on, if there is one. False ends it."""

    def request(self) -> None:
        if self._is_due:
            return
        with self._lock:
            self._is_due = True
            if self._requests is not None:
                self._requests.put(True)
                return
            self._requests = requests = SimpleQueue[bool]()
        requests.put(True)
        try:
            threading.Thread(target=self._serve, args=(requests,), daemon=True).start()
        except RuntimeError:  # The limit on processes allows no more threads.
            self.finish()

    def _serve(self, requests: SimpleQueue[bool]) -> None:
        while self._is_asked(requests):
            try:
                requests.get(timeout=self._delay)
                return  # While the work is due, only `finish` sends anything.
            except Empty:
                self._is_due = False
                self._work()

    def _is_asked(self, requests: SimpleQueue[bool]) -> bool:
        try:
            return requests.get(timeout=_IDLE_SECONDS)
        except Empty:
            with self._lock:
                if not requests.empty():
                    return requests.get()
                self._requests = None
                return False

    def finish(self) -> None:
        """Do the work now if it is due, and end the thread."""
        with self._lock:
            requests, self._requests = self._requests, None
            is_due, self._is_due = self._is_due, False
        if requests is not None:
            requests.put(False)
        if is_due:
            self._work()
