"""A least-recently-used cache with a budget in bytes."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_PROTECTED_SHARE = 0.25
# After this, a thread loads for itself, so that threads do not queue up behind a read that hangs.
_LONGEST_WAIT_SECONDS = 0.5


class Cache(Generic[_Value]):
    """Protected entries, while they take under a quarter of the budget, outlast any flood of others."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.size_bytes = 0
        self._ordinary: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._protected: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._protected_bytes = 0
        self._loading: dict[Hashable, threading.Event] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            for entries in (self._protected, self._ordinary):
                if (entry := entries.get(key)) is not None:
                    entries.move_to_end(key)
                    return entry[0]
            return None

    def put(self, key: Hashable, value: _Value, size_bytes: int, *, protected: bool = False) -> None:
        with self._lock:
            self._discard(key)
            (self._protected if protected else self._ordinary)[key] = (value, size_bytes)
            self.size_bytes += size_bytes
            self._protected_bytes += size_bytes if protected else 0
            while self.size_bytes > self.budget_bytes:
                is_over_share = self._protected_bytes > _PROTECTED_SHARE * self.budget_bytes
                self._discard(next(iter(self._protected if is_over_share else self._ordinary)))

    @contextlib.contextmanager
    def loading(self, key: Hashable) -> Iterator[_Value | None]:
        """Gives the value if another thread was loading it; otherwise the caller loads it and puts it."""
        own = threading.Event()
        first = self._loading.setdefault(key, own)
        try:
            if first is not own:
                first.wait(_LONGEST_WAIT_SECONDS)
            yield self.get(key)
        finally:
            if first is own:
                del self._loading[key]
                own.set()

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._discard(key)

    def _discard(self, key: Hashable) -> None:
        if (entry := self._ordinary.pop(key, None)) is not None:
            self.size_bytes -= entry[1]
        elif (entry := self._protected.pop(key, None)) is not None:
            self.size_bytes -= entry[1]
            self._protected_bytes -= entry[1]
