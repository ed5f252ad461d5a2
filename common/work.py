"""The request that this thread works for, so that code far below it can be stopped and can reserve memory.

Outside a request these do nothing. Call none of them under a lock that other requests need.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self, TypeVar

from .errors import OverLimitError, QueryCancelledError

_Result = TypeVar("_Result")


class Work(Protocol):
    @property
    def memory_limit_bytes(self) -> int: ...

    def checkpoint(self) -> None: ...

    def reserve(self, size_bytes: int) -> None: ...

    def release(self, size_bytes: int) -> None: ...


class StartAgain(Exception):
    """Nothing is wrong with the work, but it cannot go on here or now."""


class ViewLost(StartAgain):
    """It needs rows that its reader has let go of."""


class TooSlowHere(StartAgain):
    """Work that must be brief would not be. It starts again on a thread that has the time."""


class TooLargeHere(TooSlowHere):
    """Nor would the same work be the next time."""


class _Thread(threading.local):
    work: Work | None = None
    may_wait = True
    on_waiting: Callable[[], None] | None = None
    child_seconds = 0.0


_thread = _Thread()


# This and `holding` are classes since a request enters dozens, and a generator costs three times as much.
class working_for:
    """Without `may_wait`, `before_waiting` raises until the block ends."""

    __slots__ = ("_earlier", "_may_wait", "_work")

    def __init__(self, work: Work | None, may_wait: bool = True) -> None:
        self._work, self._may_wait = work, may_wait

    def __enter__(self) -> None:
        self._earlier = _thread.work, _thread.may_wait
        _thread.work, _thread.may_wait = self._work, self._may_wait and _thread.may_wait

    def __exit__(self, *exception: object) -> None:
        _thread.work, _thread.may_wait = self._earlier


def before_waiting() -> None:
    """A read calls this before it waits for a file, a process or a long-held lock, or takes a long step."""
    if not _thread.may_wait:
        raise TooSlowHere
    if _thread.on_waiting is not None:
        _thread.on_waiting()


@contextmanager
def noting_waits(on_waiting: Callable[[], None]) -> Iterator[None]:
    """Until the block ends, `before_waiting` calls it. These blocks do not nest."""
    _thread.on_waiting = on_waiting
    try:
        yield
    finally:
        _thread.on_waiting = None


def before_large_step() -> None:
    """A read calls this once its size shows that it will not be brief."""
    if not _thread.may_wait:
        raise TooLargeHere


def checkpoint() -> None:
    """Raises if the work must stop."""
    if (work := _thread.work) is not None:
        work.checkpoint()


def memory_limit_bytes() -> int:
    return sys.maxsize if (work := _thread.work) is None else work.memory_limit_bytes


def reserve(size_bytes: int) -> None:
    """Until the request ends. Raises if that is more than it may hold."""
    if (work := _thread.work) is not None:
        work.reserve(size_bytes)


class holding:
    """Reserves until the block ends, for `work` or else for this thread's."""

    __slots__ = ("_size_bytes", "_work")

    def __init__(self, size_bytes: int, work: Work | None = None) -> None:
        self._size_bytes, self._work = size_bytes, work or _thread.work

    def __enter__(self) -> None:
        if self._work is not None:
            self._work.reserve(self._size_bytes)

    def __exit__(self, *exception: object) -> None:
        if self._work is not None:
            self._work.release(self._size_bytes)


def cpu_seconds() -> float:
    """Of this thread, and of the processes that it waited for."""
    return time.thread_time() + _thread.child_seconds


def add_child_seconds(seconds: float) -> None:
    _thread.child_seconds += seconds


class BoundedWork:
    """Work with a limit of its own. The request's task enters it, and `run` is for its thread."""

    memory_limit_bytes = sys.maxsize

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
