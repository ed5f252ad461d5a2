"""Where decoded requests gather while the ones before them wait for the disk."""

import threading
from typing import Generic, TypeVar

from promlake.common.units import KIB, MIB

_Item = TypeVar("_Item")

# Requests share one fsync until they pass either of these.
_MOST_DECOMPRESSED_BYTES = 16 * MIB
_MOST_POINTS = 200_000
# What a request is charged however small it is, so that a stream of empty ones also fills a group.
_MIN_REQUEST_BYTES = 64 * KIB


class NextGroup(Generic[_Item]):
    """Any thread adds, and one takes."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._items: list[_Item] = []
        self._points = self._decompressed_bytes = 0
        self._is_closed = False

    def add(self, item: _Item, points: int, decompressed_bytes: int) -> None:
        """Returns once there is room for another."""
        with self._changed:
            self._items.append(item)
            self._points += points
            self._decompressed_bytes += max(decompressed_bytes, _MIN_REQUEST_BYTES)
            self._changed.notify_all()
            while self._points >= _MOST_POINTS or self._decompressed_bytes >= _MOST_DECOMPRESSED_BYTES:
                self._changed.wait()

    def take(self) -> list[_Item]:
        """All that has gathered, in order. Empty only after `close`."""
        with self._changed:
            while not self._items and not self._is_closed:
                self._changed.wait()
            items, self._items = self._items, []
            self._points = self._decompressed_bytes = 0
            self._changed.notify_all()
            return items

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
