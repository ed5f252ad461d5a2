"""Lets identical requests wait for one run. Used only on the event loop."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial

from .pacing import Priority
from .requester import Requester
from .run import Run, RunState


class SharedRun:
    """`earlier` is an identical run that began too long ago to be joined."""

    def __init__(self, key: Hashable, run: Run, earlier: SharedRun | None) -> None:
        self.key, self.run = key, run
        self.request_count = 0
        # The part of the run's cost that requests which have ended were charged.
        self.paid_seconds = 0.0
        self._ended: Future[None] = Future()
        self._earlier_ended = None if earlier is None else earlier._ended
        self._step: Future[RunState] | None = None

    def next_step(self, client: Requester) -> Future[RunState] | Future[None]:
        """What to wait for next. It starts the run's next step, unless another request has."""
        run, step = self.run, self._step
        if step is not None and (not step.done() or step.exception() or step.result() is RunState.ANSWERED):
            return step
        earlier = self._earlier_ended
        will_wait = earlier is not None and not earlier.done()
        if earlier and will_wait and run.is_admitted and run.queue.priority is not Priority.URGENT:
            # Under steady writes no run stays current for long. Waiting gathers the latecomers into one.
            return earlier
        # All of Grafana can be one client, and a flood of one kind of read must not hold up its others.
        owner = (client.key, run.read.kind, run.is_wide)
        self._step = run.queue.submit(owner, partial(run.advance, will_wait))
        return self._step

    def release_latecomers(self) -> None:
        """Let the identical run that waits for this one start."""
        if not self._ended.done():
            self._ended.set_result(None)

    def end(self) -> None:
        self.release_latecomers()
        self.run.stop()
        step, self._step = self._step, None
        if step is not None:
            step.cancel()
