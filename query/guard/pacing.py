"""Makes reads give way to more important work. Any thread may call it.

Pausing does what a lower thread priority cannot: a starved thread may be holding the GIL.
"""

import math
import threading
import time
from collections.abc import Callable
from enum import StrEnum

# Of one core, for urgent and for ordinary reads, while writes are queueing.
_SHARE_BESIDE_INGEST = 0.25
# If ingest is still behind then, urgent reads get half that. Most are rules, which late samples make repeat.
_CATCH_UP_SECONDS = 10.0
# A dashboard's requests come with short gaps, in which background reads should not start up again.
_LINGER_SECONDS = 0.05
# Work too short to matter never pauses.
_FREE_SECONDS = 0.02
_POLL_SECONDS = 0.02
# Its holder may be waiting for a file, for memory or for its client.
_MOST_WAIT_FOR_TURN_SECONDS = 0.05


class Priority(StrEnum):
    """Each has a share of its own, so that small reads and alerts never sit out a large read's pause."""

    URGENT = "urgent"
    ORDINARY = "ordinary"
    BACKGROUND = "background"


class Pacer:
    """While they must give way, the reads of one priority use a share of one core between them.

    Beside ingest they also take turns. Several at once would pass the GIL around at every array operation,
    which doubles their cost, and writes would queue for it behind them all.
    """

    def __init__(self, background_share: float, ingest_is_behind: Callable[[], bool]) -> None:
        self.background_share = background_share
        self.paused_seconds = dict.fromkeys(Priority, 0.0)
        self._ingest_is_behind = ingest_is_behind
        self._demand_until = 0.0
        # The first and the last time that ingest was seen to be behind, without a break.
        self._behind_since = self._behind_at = -math.inf
        # Guards `paused_seconds` and `_resume_at`.
        self._lock = threading.Lock()
        self._resume_at = dict.fromkeys(Priority, 0.0)
        self._turn, self._turn_holder = threading.Lock(), 0

    def note_demand(self) -> None:
        """Somebody is waiting for an answer, so background reads give way for a moment."""
        self._demand_until = time.monotonic() + _LINGER_SECONDS

    def must_give_way(self, priority: Priority) -> bool:
        if not self._ingest_is_behind():
            self._behind_at = -math.inf
            return priority is Priority.BACKGROUND and time.monotonic() < self._demand_until
        if (now := time.monotonic()) > self._behind_at + _CATCH_UP_SECONDS:
            self._behind_since = now
        self._behind_at = now
        return True

    def charge(self, priority: Priority, worked_seconds: float) -> None:
        """Work that is done lengthens the next pause of any read of this priority, and ends a turn."""
        if self._turn_holder == threading.get_ident():
            self._turn_holder = 0
            self._turn.release()
        if not self.must_give_way(priority):
            self._resume_at[priority] = 0.0
            return
        share = self.background_share if priority is Priority.BACKGROUND else _SHARE_BESIDE_INGEST
        if priority is Priority.URGENT and self._behind_at > self._behind_since + _CATCH_UP_SECONDS:
            share /= 2
        with self._lock:
            earliest = time.monotonic() - worked_seconds - _FREE_SECONDS / share
            self._resume_at[priority] = max(self._resume_at[priority], earliest) + worked_seconds / share

    def pause(self, priority: Priority, stopped: threading.Event) -> None:
        start, resume_at = time.monotonic(), self._resume_at[priority]
        if resume_at <= start and not self._ingest_is_behind():
            return
        while (left := resume_at - time.monotonic()) > 0 and self.must_give_way(priority):
            if stopped.wait(min(left, _POLL_SECONDS)):
                break
        if self._ingest_is_behind() and self._turn.acquire(timeout=_MOST_WAIT_FOR_TURN_SECONDS):
            self._turn_holder = threading.get_ident()
        with self._lock:
            self.paused_seconds[priority] += time.monotonic() - start
