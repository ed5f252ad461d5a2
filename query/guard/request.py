"""One request, from its arrival until the last byte of its reply: its timeouts, and what it has cost."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from promlake.common.errors import QueryCancelledError, RetryLaterError
from promlake.common.lazy import lazy
from promlake.common.units import format_duration, format_time, milliseconds, now_ms
from promlake.query.meter import Cost

from .budgets import Budget
from .loops import FloodKeys
from .prices import Price, reply_seconds
from .read import Kind
from .refusals import timed_out
from .requester import Requester
from .run import Run
from .settings import GuardSettings

MAX_SHOWN_CHARACTERS = 2000
_SHORTEST_WAIT_SECONDS = 0.005
_numbers = itertools.count(1)


def shown(text: str) -> str:
    """Short enough to keep, and valid Unicode."""
    if len(text) > MAX_SHOWN_CHARACTERS:
        text = f"{text[:MAX_SHOWN_CHARACTERS]}… ({len(text):,} characters)"
    return text.encode(errors="replace").decode()


class ReadRequest:
    """Its own `timeout_ms` covers both running and waiting in queues."""

    def __init__(
        self, client: Requester, kind: Kind, text: str, settings: GuardSettings, timeout_ms: int | None = None
    ) -> None:
        self.id = next(_numbers)
        self.client, self.kind, self.text, self.settings = client, kind, shown(text), settings
        self.started_ms, self.started = now_ms(), time.monotonic()
        self.run: Run | None = None
        self.is_follower = False
        # Where it would first wait, and what was spent on trying it at once instead.
        self.first_lane = ""
        self.tiny_seconds = 0.0
        self.budget = Budget.LOOKUP if kind.is_lookup else Budget.ALERT if client.is_alert else Budget.QUERY
        # What that budget has been charged, once admitted.
        self.charged: Price | None = None
        self.is_exempt = kind.is_internal
        # The part of a shared run that other requests have paid for.
        self.prepaid_seconds = 0.0
        # Of a lookup.
        self.flood_keys: FloodKeys = ()
        self.reply_bytes = 0
        # Spent waiting for the client to take its reply, which no timeout counts.
        self.network_seconds = 0.0
        self._timeout_ms = timeout_ms
        self._run_seconds_before = 0.0
        self._is_cancelled = False

    @lazy
    def _woken(self) -> asyncio.Event:
        return asyncio.Event()

    @property
    def seconds(self) -> float:
        """What it has cost so far, in seconds of work."""
        work_seconds = 0 if self.run is None else max(self.run.seconds - self.prepaid_seconds, 0)
        return self.tiny_seconds + work_seconds + reply_seconds(self.reply_bytes)

    @property
    def lane(self) -> str:
        return self.run.queue.lane if self.run else self.first_lane

    @property
    def is_being_worked_on(self) -> bool:
        return self.run is not None and self.run.is_running

    def follow(self, run: Run, is_follower: bool = False) -> None:
        """From now on the run's time on a thread counts as running, and the rest as waiting in a queue."""
        self.run, self.is_follower, self._run_seconds_before = run, is_follower, run.running_seconds()

    def cancel(self) -> None:
        """Call it on the event loop."""
        self._is_cancelled = True
        self._woken.set()

    def check_wanted(self) -> float:
        """Raises if it was cancelled or has timed out. Returns the least time that is left."""
        self._raise_if_cancelled()
        elapsed = time.monotonic() - self.started - self.network_seconds
        running = self.run.running_seconds() - self._run_seconds_before if self.run else 0
        run_timeout, queue_timeout = self.settings.query_timeout, self.settings.queue_timeout
        in_all = math.inf
        if self._timeout_ms is not None and (in_all := self._timeout_ms / 1000 - elapsed) <= 0:
            raise timed_out(self._timeout_ms)
        if (to_run := run_timeout.total_seconds() - running) <= 0:
            raise timed_out(milliseconds(run_timeout))
        if (to_wait := queue_timeout.total_seconds() - (elapsed - running)) <= 0:
            raise RetryLaterError(
                f"The server is busy: this read waited {format_duration(milliseconds(queue_timeout))} for "
                f"its {self.lane} lane (queue_timeout). Try again shortly, with fewer requests at once."
            )
        return min(in_all, to_run, to_wait)

    async def wait_for(
        self, work: Future[Any] | asyncio.Future[Any], seconds_left: Callable[[], float]
    ) -> Any:
        """Its result, unless the request is cancelled or `seconds_left` raises. `work` is left to go on."""
        loop, woken = asyncio.get_running_loop(), self._woken

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        work.add_done_callback(wake)
        while not work.done():
            self._raise_if_cancelled()
            timer = loop.call_later(max(seconds_left(), _SHORTEST_WAIT_SECONDS), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
                woken.clear()
        return work.result()

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise QueryCancelledError("query was cancelled by an admin")

    def describe(self) -> dict[str, Any]:
        cost = self.run.cost if self.run else Cost()
        return {
            "id": self.id,
            "kind": self.kind.value,
            "query": self.text,
            "client": self.client.describe(),
            "started": format_time(self.started_ms),
            "elapsedSeconds": round(time.monotonic() - self.started, 6),
            "lane": self.lane,
            "shared": self.is_follower,
            "costSeconds": round(self.seconds, 6),
            "replyBytes": self.reply_bytes,
            "seriesTouched": cost.series,
            "samplesScanned": cost.samples,
            "peakMemoryBytes": cost.memory_bytes,
        }
