"""The request that this thread works for, so that code far below it can be stopped and can reserve memory.

Outside a request these do nothing. Call none of them under a lock that other requests need.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self, TypeVar

from .errors import OverLimitError, QueryCancelledError

_Result = TypeVar("_Result")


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


class BoundedWork:
    """Work with a limit of its own. The request's task enters it, and `run` is for its thread."""

    def __init__(self, max_cpu_seconds: float, refusal: str) -> None:
        self._max_cpu_seconds, self._refusal = max_cpu_seconds, refusal
        self._deadline = 0.0
        self._has_ended = False
        self._outer: Work | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended = True

    def run(self, function: Callable[[], _Result]) -> _Result:
        self._deadline = cpu_seconds() + self._max_cpu_seconds
        self._outer = _thread.work
        with working_for(self):
            return function()

    def checkpoint(self) -> None:
        if self._has_ended:
            raise QueryCancelledError("the request has ended")
        if self._outer is not None:
            self._outer.checkpoint()
        if cpu_seconds() > self._deadline:
            raise OverLimitError(self._refusal)

    def reserve(self, size_bytes: int) -> None:
        pass

    def release(self, size_bytes: int) -> None:
        pass
