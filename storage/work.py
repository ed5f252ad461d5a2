"""The request that this thread works for, so that code far below it can be stopped and can reserve memory.

Outside a request these do nothing. Call none of them under a lock that other requests need.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Work(Protocol):
    def checkpoint(self) -> None: ...

    def reserve(self, size_bytes: int) -> None: ...

    def release(self, size_bytes: int) -> None: ...


class _Thread(threading.local):
    work: Work | None = None
    child_seconds = 0.0


_thread = _Thread()


@contextmanager
def working_for(work: Work | None) -> Iterator[None]:
    earlier, _thread.work = _thread.work, work
    try:
        yield
    finally:
        _thread.work = earlier


def current() -> Work | None:
    """To hand to `working_for` on another thread."""
    return _thread.work


def checkpoint() -> None:
    """Raises if the work must stop."""
    if (work := _thread.work) is not None:
        work.checkpoint()


def reserve(size_bytes: int) -> None:
    """Until the request ends. Raises if that is more than it may hold."""
    if (work := _thread.work) is not None:
        work.reserve(size_bytes)


@contextmanager
def holding(size_bytes: int) -> Iterator[None]:
    work = _thread.work
    reserve(size_bytes)
    try:
        yield
    finally:
        if work is not None:
            work.release(size_bytes)


def cpu_seconds() -> float:
    """Of this thread, and of the processes that it waited for."""
    return time.thread_time() + _thread.child_seconds


def add_child_seconds(seconds: float) -> None:
    _thread.child_seconds += seconds
