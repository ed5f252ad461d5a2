"""Frees flushed heads that slow reads still hold, by leaving each read a copy of only its own series' rows.

Under overload reads take turns and last through many flushes. Each would otherwise keep a whole head.
"""

import threading
import weakref

import numpy as np

from promlake.common import work
from promlake.model.tables import Table

from .scanner import Scanner
from .selection import StoredSelection


class Narrowing:
    """Of one reader that has finished selecting. Any thread may `narrow` it."""

    def __init__(self, scanner: Scanner, selections: list[weakref.ref[StoredSelection]]) -> None:
        self._scanner, self._selections = scanner, selections
        self._lock = threading.Lock()
        self._is_called_off = self._has_narrowed = False
        self._first_untried = 0

    def call_off(self) -> None:
        """Before the reader selects again."""
        with self._lock:
            if self._has_narrowed:
                raise work.ViewLost
            self._is_called_off = True

    def narrow(self, first_unflushed: int) -> None:
        with self._lock:
            views = list(self._scanner.generations)
            for place, view in enumerate(views):
                head = view.heads.get(Table.SAMPLES)
                if (
                    head is None
                    or self._is_called_off
                    or not self._first_untried <= view.number < first_unflushed
                ):
                    continue
                selected = [each.keys.ids for alive in self._selections if (each := alive()) is not None]
                narrowed = head.narrowed(np.unique(np.concatenate([np.empty(0, np.int64), *selected])))
                views[place] = view._replace(heads={**view.heads, Table.SAMPLES: narrowed})
                self._has_narrowed |= narrowed is not head
            self._scanner.generations, self._first_untried = views, first_unflushed


class Narrowings:
    """Those of a store's readers. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: weakref.WeakSet[Narrowing] = weakref.WeakSet()

    def add(self, narrowing: Narrowing) -> None:
        with self._lock:
            self._all.add(narrowing)

    def narrow(self, first_unflushed: int) -> None:
        """The heads of the generations before that one."""
        with self._lock:
            narrowings = list(self._all)
        for each in narrowings:
            each.narrow(first_unflushed)
