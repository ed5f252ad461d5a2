"""Reads of different sizes run on different threads, so that a small one never waits for a large one."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from promlake.common.units import MIB

from .pacing import Pacer
from .prices import Price
from .read import Kind
from .settings import GuardSettings
from .turns import Turns
from .workers import Workers

QUICK_LOOKUP_SECONDS = 0.05
# Lower than for lookups, since samples that are not cached take several times their price.
_QUICK_SECONDS = 0.02
_MEDIUM_SECONDS = 0.25
_FORWARDED_SECONDS = 0.05
_QUICK_OVERRUN_SECONDS = 0.25
_FORWARDED_OVERRUN_SECONDS = 1.0
_MEDIUM_OVERRUN_SECONDS = 3.0
# A dashboard's requests come with short gaps, in which wide reads should not start up again.
_LINGER_SECONDS = 0.05
# Of one core, while writes are queueing.
_SHARE_BESIDE_INGEST = 0.25
_BACKGROUND_UNSENT_BYTES = 32 * MIB
# Quick reads are mostly Python, and more threads would only contend for the GIL.
_QUICK_THREADS = 4
# Where reads wait for the network, a small one waits for most of its time.
_REMOTE_QUICK_THREADS = 16


class Lane:
    def __init__(
        self,
        name: str,
        pacer: Pacer,
        overrun_seconds: float = math.inf,
        is_urgent: bool = False,
        is_background: bool = False,
    ) -> None:
        """A read that costs more than `overrun_seconds` must leave if others are waiting.

        Urgent lanes may use the reserve of memory. Background lanes give way to the interactive ones.
        """
        self.name = name
        self.pacer = pacer
        self.overrun_seconds = overrun_seconds
        self.is_urgent = is_urgent
        self.is_background = is_background
        self.workers = Workers(name, 1)
        # Threads of their own, or each piece of a long reply would queue behind whole reads.
        self.senders = Workers(f"{name}-reply", 1)
        # The memory of each reply that is being sent. Each operation on it is atomic.
        self.unsent_bytes: dict[object, int] = {}

    @property
    def is_backed_up(self) -> bool:
        """Paced replies leave slowly, and would pile up if new reads kept starting."""
        return self.is_background and sum(list(self.unsent_bytes.values())) > _BACKGROUND_UNSENT_BYTES


class Lanes:
    def __init__(
        self, settings: GuardSettings, ingest_is_behind: Callable[[], bool], is_remote: bool = False
    ) -> None:
        """`is_remote`: the data is on other machines, so a read waits for the network, and they work."""
        self.is_remote = is_remote
        self._ingest_is_behind = ingest_is_behind
        self._interactive_until = 0.0
        self._quick_turns = Turns()
        self.pacers = {
            "urgent": Pacer(_SHARE_BESIDE_INGEST, ingest_is_behind),
            "ordinary": Pacer(_SHARE_BESIDE_INGEST, ingest_is_behind),
            "background": Pacer(settings.wide_read_share, self._background_must_give_way),
        }
        urgent, ordinary, background = self.pacers.values()
        self.quick = Lane("quick", urgent, _QUICK_OVERRUN_SECONDS, is_urgent=True)
        self.forwarded = Lane("forwarded", urgent, _FORWARDED_OVERRUN_SECONDS, is_urgent=True)
        self.alert = Lane("alert", urgent, is_urgent=True)
        self.medium = Lane("medium", ordinary, _MEDIUM_OVERRUN_SECONDS)
        self.large = Lane("large", ordinary)
        self.sql = Lane("sql", ordinary)
        self.pricing = Lane("pricing", background, _QUICK_OVERRUN_SECONDS, is_background=True)
        self.lookup = Lane("lookup", background, is_background=True)
        self.wide_lookup = Lane("wide_lookup", background, is_background=True)
        self.wide_query = Lane("wide_query", background, is_background=True)
        # Freeing a stopped read may close files or end a process.
        self.cleaner = Workers("cleaner", 1)
        self.reconfigure(settings)

    def __iter__(self) -> Iterator[Lane]:
        yield from (self.quick, self.forwarded, self.alert, self.medium, self.large, self.sql)
        yield from (self.pricing, self.lookup, self.wide_lookup, self.wide_query)

    def reconfigure(self, settings: GuardSettings) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = settings.max_concurrent_reads or max(cores, 2) * (2 if self.is_remote else 1)
        self.pacers["background"].share = settings.wide_read_share
        for lane in self:
            lane.workers.size = lane.senders.size = 1 if lane.is_background else size
            lane.workers.max_queued = settings.max_queued_reads
        self.quick.workers.size = _REMOTE_QUICK_THREADS if self.is_remote else _QUICK_THREADS
        self.forwarded.workers.size = self.forwarded.senders.size = max(size, _QUICK_THREADS)

    def entrance_for(self, kind: Kind) -> Lane:
        """The lane in which a small read is parsed, priced and answered in one go."""
        return self.forwarded if kind is Kind.FORWARDED else self.quick

    def turn_in(self, lane: Lane) -> AbstractContextManager[None]:
        return self._quick_turns.taken() if lane is self.quick and not self.is_remote else nullcontext()

    def lane_for(self, kind: Kind, price: Price, is_alert: bool) -> Lane:
        if kind is Kind.SQL:
            return self.sql
        if kind is Kind.FORWARDED and price.seconds <= _FORWARDED_SECONDS:
            return self.forwarded
        if (
            price.seconds <= (QUICK_LOOKUP_SECONDS if kind.is_lookup else _QUICK_SECONDS)
            and not price.is_wide
        ):
            return self.quick
        if kind.is_lookup:
            return self.wide_lookup if price.is_wide else self.lookup
        if is_alert:
            return self.alert
        if price.is_wide:
            return self.wide_query
        return self.medium if price.seconds <= _MEDIUM_SECONDS else self.large

    def note_work(self, lane: Lane) -> None:
        """Called as a read works, at each checkpoint."""
        if lane.is_urgent or lane is self.medium:
            self.note_demand()

    def note_demand(self) -> None:
        self._interactive_until = time.monotonic() + _LINGER_SECONDS

    def _background_must_give_way(self) -> bool:
        return time.monotonic() < self._interactive_until or self._ingest_is_behind()

    def close(self) -> None:
        for lane in self:
            lane.workers.close()
            lane.senders.close()
        self.cleaner.close()
