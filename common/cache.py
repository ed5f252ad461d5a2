"""Least-recently-used caches, each of one kind of value. Several may share a budget in bytes.

The budget owns the entries, and its lock guards them. Any thread may use a cache.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from . import work

_Value = TypeVar("_Value")
_PROTECTED_SHARE = 0.25


class CacheBudget:
    """Protected entries, while they take under a quarter of the limit, outlast any flood of others."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.size_bytes = 0
        self._ordinary: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._protected: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._protected_bytes = 0
        self._lock = threading.Lock()

    def get(self, tag: object, keys: Iterable[Hashable], protected: bool) -> list[Any]:
        entries, found = self._protected if protected else self._ordinary, []
        with self._lock:
            for key in keys:
                if entry := entries.get((tag, key)):
                    entries.move_to_end((tag, key))
                found.append(entry and entry[0])
        return found

    def put(self, key: Hashable, value: object, size_bytes: int, protected: bool) -> None:
        with self._lock:
            self._discard(key)
            (self._protected if protected else self._ordinary)[key] = (value, size_bytes)
            self.size_bytes += size_bytes
            self._protected_bytes += size_bytes if protected else 0
            self._evict()

    def resize(self, limit_bytes: int) -> None:
        with self._lock:
            self.limit_bytes = limit_bytes
            self._evict()

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._discard(key)

    def _evict(self) -> None:
        while self.size_bytes > self.limit_bytes:
            is_over_share = self._protected_bytes > _PROTECTED_SHARE * self.limit_bytes
            self._discard(next(iter(self._protected if is_over_share else self._ordinary)))

    def _discard(self, key: Hashable) -> None:
        if (entry := self._ordinary.pop(key, None)) is not None:
            self.size_bytes -= entry[1]
        elif (entry := self._protected.pop(key, None)) is not None:
            self.size_bytes -= entry[1]
            self._protected_bytes -= entry[1]


class Cache(Generic[_Value]):
    """`budget` is one to share, or the bytes of one of its own."""

    def __init__(self, budget: CacheBudget | int, *, protected: bool = False) -> None:
        self.budget = budget if isinstance(budget, CacheBudget) else CacheBudget(budget)
        self._protected = protected
        self._tag = object()  # Keeps its keys apart from those of the other caches in the budget.
        self._loading: dict[Hashable, threading.Event] = {}

    @property
    def budget_bytes(self) -> int:
        return self.budget.limit_bytes

    @property
    def size_bytes(self) -> int:
        """Of all the caches in its budget."""
        return self.budget.size_bytes

    def get(self, key: Hashable) -> _Value | None:
        return self.budget.get(self._tag, (key,), self._protected)[0]

    def get_all(self, keys: Iterable[Hashable]) -> list[_Value | None]:
        return self.budget.get(self._tag, keys, self._protected)

    def put(self, key: Hashable, value: _Value, size_bytes: int) -> None:
        self.budget.put((self._tag, key), value, size_bytes, self._protected)

    def discard(self, key: Hashable) -> None:
        self.budget.discard((self._tag, key))

    @contextlib.contextmanager
    def loading(self, key: Hashable, wait_seconds: float = 0.5) -> Iterator[_Value | None]:
        """Gives the value if another thread was loading it; otherwise the caller loads it and puts it.

        The wait is short, so that threads do not queue up behind a read that hangs.
        """
        work.before_waiting()
        own = threading.Event()
        first = self._loading.setdefault(key, own)
        try:
            if first is not own:
                first.wait(wait_seconds)
            yield self.get(key)
        finally:
            if first is own:
                del self._loading[key]
                own.set()
