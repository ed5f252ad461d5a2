"""Lets identical requests wait for one run. Used only on the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable

from .client import Client
from .pieces import Pieces
from .read import Read
from .run import Run


class Flight:
    def __init__(self, key: Hashable, run: Run, earlier: Flight | None) -> None:
        self.key = key
        self.run = run
        self.riders = 0
        self.is_answered = False
        self.paid_seconds = 0.0
        self._ended = asyncio.Event()
        self._earlier_ended = None if earlier is None else earlier._ended
        run.must_wait = earlier is not None and not earlier._ended.is_set()
        self._step: asyncio.Task[None] | None = None
        self._first_pieces_taken = False

    @property
    def can_be_joined(self) -> bool:
        return not self._ended.is_set() and self.run.is_current

    async def advance(self, client: Client) -> None:
        """Wait for the run's next step, and start it unless another rider has."""
        if self._step is None or (self._step.done() and not self._step.exception()):
            self._step = asyncio.create_task(self._take_step(client))
        await asyncio.shield(self._step)

    async def _take_step(self, client: Client) -> None:
        run = self.run
        if self._earlier_ended and run.is_admitted and not run.lane.is_urgent:
            # Under steady writes no run stays current for long. Waiting gathers the latecomers into one.
            await self._earlier_ended.wait()
        try:
            # All of Grafana can be one client, and a flood of one kind of read must not hold up its others.
            await asyncio.wrap_future(run.lane.workers.submit((client.key, run.kind), run.advance))
        except Exception:
            self._ended.set()
            raise
        if run.pieces is not None:
            self.is_answered = True
            self._ended.set()

    def take_first_pieces(self) -> Pieces | None:
        """Only one rider can continue the reply that the run began."""
        was_taken, self._first_pieces_taken = self._first_pieces_taken, True
        return None if was_taken else self.run.pieces

    def end(self) -> None:
        self._ended.set()
        self.run.stop()
        step, self._step = self._step, None
        if step is not None and not step.cancel():
            step.exception()  # Or asyncio logs it as never retrieved.


class Flights:
    def __init__(self) -> None:
        self._flights: dict[Hashable, Flight] = {}

    def join(self, read: Read, client: Client, new_run: Callable[[], Run]) -> Flight:
        key = (read.key or object(), client.is_alert, client.accepts_gzip)
        flight = self._flights.get(key)
        if flight is None or not flight.can_be_joined:
            flight = self._flights[key] = Flight(key, new_run(), flight)
        flight.riders += 1
        return flight

    def leave(self, flight: Flight) -> None:
        flight.riders -= 1
        if not flight.riders:
            flight.end()
            if self._flights.get(flight.key) is flight:
                del self._flights[flight.key]
