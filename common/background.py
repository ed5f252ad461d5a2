"""Runs housekeeping on a thread. A task that fails is logged, counted and tried again."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter

from .errors import PromlakeError

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


class StoppingError(Exception):
    """Raised within long work when the store is closing."""


@dataclass
class Task:
    """`run` returns a true value if it has more to do at once."""

    name: str
    run: Callable[[], object]
    every_seconds: float
    most_backoff_seconds: float = 30.0
    due: float = 0.0
    failures: int = 0


class TaskMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, description: str) -> Counter:
            return Counter(f"promlake_background_task_{name}", description, ["task"], registry=registry)

        self.runs = counter("runs", "Runs of each background task.")
        self.failures = counter("failures", "Runs of each background task that failed, and will be retried.")
        self.seconds = counter("seconds", "Time spent in each background task.")


class TaskThread:
    """Runs its tasks in turn, from now until `stopping` is set. Setting `wake` ends a pause between turns."""

    def __init__(
        self,
        name: str,
        tasks: Sequence[Task],
        stopping: threading.Event,
        metrics: TaskMetrics,
        *,
        wake: threading.Event | None = None,
        niceness: int = 0,
    ) -> None:
        self._niceness = niceness
        self._tasks = tasks
        self._wake = wake or threading.Event()
        self._stopping = stopping
        self._metrics = metrics
        for task in tasks:
            for counter in (metrics.runs, metrics.failures, metrics.seconds):
                counter.labels(task.name)
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._wake.set()
        self._thread.join()

    def _loop(self) -> None:
        if sys.platform == "linux":  # Elsewhere it would apply to the whole process.
            with suppress(OSError):
                os.nice(self._niceness)
        busy = False
        while True:
            self._wake.wait(0 if busy else _TICK_SECONDS)
            self._wake.clear()
            if self._stopping.is_set():
                return
            busy = False
            for task in self._tasks:
                if time.monotonic() >= task.due and not self._stopping.is_set():
                    busy |= self._run(task)

    def _run(self, task: Task) -> bool:
        started, has_more = time.monotonic(), False
        try:
            has_more = bool(task.run())
        except StoppingError:
            return False
        except Exception as error:
            task.failures += 1
            self._metrics.failures.labels(task.name).inc()
            wait_seconds = min(0.5 * 2 ** min(task.failures, 8), task.most_backoff_seconds)
            # The system's errors explain themselves; anything else is a bug, and needs its traceback.
            is_bug = not isinstance(error, OSError | PromlakeError)
            logger.error(
                "%s failed, and is retried in %g s: %s", task.name, wait_seconds, error, exc_info=is_bug
            )
        else:
            task.failures, wait_seconds = 0, 0 if has_more else task.every_seconds
        task.due = time.monotonic() + wait_seconds
        self._metrics.runs.labels(task.name).inc()
        self._metrics.seconds.labels(task.name).inc(time.monotonic() - started)
        return has_more
