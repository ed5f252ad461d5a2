"""One request, from its arrival until the last byte of its reply."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from promlake.common.errors import PromlakeError, QueryCancelledError
from promlake.common.units import format_time, now_ms

from .client import Client
from .prices import Price, reply_seconds
from .read import Kind
from .refusals import timed_out, waited_too_long

if TYPE_CHECKING:
    from promlake.query.meter import Cost

MAX_SHOWN_CHARACTERS = 2000
_TIMER_SECONDS = 0.005
_numbers = itertools.count(1)


class Timeouts(NamedTuple):
    """A request's own timeout covers both running and waiting in queues."""

    running_ms: int
    queued_ms: int
    request_ms: float = math.inf


class Work(Protocol):
    @property
    def cost(self) -> Cost: ...

    @property
    def seconds(self) -> float: ...


def shown(text: str) -> str:
    """Short enough to keep, and valid Unicode."""
    if len(text) > MAX_SHOWN_CHARACTERS:
        text = f"{text[:MAX_SHOWN_CHARACTERS]}… ({len(text):,} characters)"
    return text.encode(errors="replace").decode()


class Ticket:
    def __init__(self, client: Client, kind: Kind, text: str, timeouts: Timeouts) -> None:
        self.id = next(_numbers)
        self.client = client
        self.kind = kind
        self.text = shown(text)
        self.started_ms = now_ms()
        self.started = time.monotonic()
        # Spent waiting for the client to take its reply, which no timeout counts.
        self.network_seconds = 0.0
        self.work: Work | None = None
        self.is_follower = False
        # The part of shared work that other requests have paid for.
        self.prepaid_seconds = 0.0
        self.lane = ""
        # What the client's budget has been charged, once admitted.
        self.charged: Price | None = None
        self.is_exempt = kind is Kind.FORWARDED
        self.reply_bytes = 0
        self._timeouts = timeouts
        self._running_seconds: Callable[[], float] | None = None
        self._is_cancelled = False
        self._wait: asyncio.Timeout | None = None

    @property
    def seconds(self) -> float:
        work_seconds = 0 if self.work is None else max(self.work.seconds - self.prepaid_seconds, 0)
        return work_seconds + reply_seconds(self.reply_bytes)

    def cancel(self) -> None:
        """Call it on the event loop."""
        self._is_cancelled = True
        if self._wait is not None and not self._wait.expired():
            self._wait.reschedule(0)

    def follow(self, running_seconds: Callable[[], float]) -> None:
        """From now on only what this clock adds counts as running, and the rest as waiting in a queue."""
        before = running_seconds()
        self._running_seconds = lambda: running_seconds() - before

    def check_wanted(self) -> float:
        """Returns the least time that is left."""
        if self._is_cancelled:
            raise QueryCancelledError("query was cancelled by an admin")
        timeouts = self._timeouts
        elapsed = time.monotonic() - self.started - self.network_seconds
        running = self._running_seconds() if self._running_seconds else elapsed
        if (in_all := timeouts.request_ms / 1000 - elapsed) <= 0:
            raise timed_out(int(timeouts.request_ms))
        if (to_run := timeouts.running_ms / 1000 - running) <= 0:
            raise timed_out(timeouts.running_ms)
        if (to_wait := timeouts.queued_ms / 1000 - (elapsed - running)) <= 0:
            raise waited_too_long(timeouts.queued_ms, self.lane)
        return min(in_all, to_run, to_wait)

    @asynccontextmanager
    async def waiting(
        self, seconds: float | None = None, error: Callable[[], PromlakeError] | None = None
    ) -> AsyncIterator[None]:
        """Ends the wait inside when cancelled, and at a timeout or else with `error` after `seconds`."""
        loop, left_seconds = asyncio.get_running_loop(), self.check_wanted()
        wait = self._wait = asyncio.timeout(seconds)
        timer: asyncio.TimerHandle | None = None

        def look_again() -> None:
            nonlocal timer, error
            try:
                timer = loop.call_later(max(self.check_wanted(), _TIMER_SECONDS), look_again)
            except PromlakeError as ended:
                error = partial(type(ended), str(ended))
                if not wait.expired():
                    wait.reschedule(0)

        if seconds is None:
            timer = loop.call_later(left_seconds, look_again)
        try:
            async with wait:
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            if self._is_cancelled:
                self.check_wanted()
            assert error is not None
            raise error() from None
        finally:
            self._wait = None
            if timer is not None:
                timer.cancel()

    def describe(self) -> dict[str, Any]:
        description: dict[str, Any] = {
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
        }
        cost = self.work.cost if self.work else None
        description["seriesTouched"] = cost.series if cost else 0
        description["samplesScanned"] = cost.samples if cost else 0
        description["peakMemoryBytes"] = cost.memory_bytes if cost else 0
        return description
