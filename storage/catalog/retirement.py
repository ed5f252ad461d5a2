"""Files outlive their readers: replaced files wait in the staging folder until those have finished.

The catalog retires and collects them, and any thread may be `reading`. One lock guards both lists.
"""

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from promlake.common import durable
from promlake.storage.layout import day_named

# Another process may be listing a folder at the moment when it is exchanged. Were the old folder emptied
# at once, that listing would come out short; after this long it has the old names, and fails on opening them.
_LISTING_GRACE_SECONDS = 3.0


class _Retired(NamedTuple):
    path: Path
    names: tuple[str, ...]
    retired_tick: int
    not_before: float


class Retirement:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a forgotten reader at any moment.
        # Puts the starts of readers and the retirements of files in one order.
        self._ticks = itertools.count(1)
        self._readers: set[int] = set()
        self._retired: list[_Retired] = []
        # Where a file that has left its place is, by name.
        self.moved: dict[str, Path] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Meanwhile no file is removed that a manifest has listed since this began."""
        yield from self._read()

    def begin_reading(self) -> Callable[[], None]:
        """Likewise, until what it returns is called or forgotten."""
        next(reading := self._read())
        return reading.close

    def _read(self) -> Generator[None, None, None]:
        with self._lock:
            self._readers.add(began := next(self._ticks))
        try:
            yield
        finally:
            with self._lock:
                self._readers.discard(began)

    def retire(self, path: Path, names: tuple[str, ...] = (), *, was_public: bool = False) -> None:
        """Call once no new reader can learn of the files with these `names`."""
        not_before = time.monotonic() + _LISTING_GRACE_SECONDS if was_public else 0.0
        with self._lock:
            self._retired.append(_Retired(path, names, next(self._ticks), not_before))

    def holds(self, path: Path) -> bool:
        with self._lock:
            return any(item.path == path for item in self._retired)

    def wait_out_grace(self) -> None:
        """Afterwards only readers keep `collect` from freeing all that is retired."""
        with self._lock:
            last = max((item.not_before for item in self._retired), default=0.0)
        time.sleep(max(last - time.monotonic(), 0))

    def collect(self, is_saved: Callable[[int], bool], *, final: bool = False) -> None:
        """Remove what nobody reads any more.

        An entry in staging tells recovery that its day was being changed, so it stays, emptied to free
        its space, until that day's manifest is saved.
        """
        with self._lock:
            oldest, now = min(self._readers.copy(), default=float("inf")), time.monotonic()
            due: list[_Retired] = []
            waiting: list[_Retired] = []
            for item in self._retired:
                is_due = item.retired_tick < oldest and (final or item.not_before <= now)
                (due if is_due else waiting).append(item)
            self._retired = waiting
        failure = None
        for item in due:
            for name in item.names:
                self.moved.pop(name, None)
            day = day_named(item.path.name)
            try:
                if day is None or is_saved(day):
                    durable.remove(item.path)
                    continue
                _empty(item.path)
            except OSError as error:
                failure = error
            self.retire(item.path)
        if failure is not None:
            raise failure


def _empty(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        durable.write_file(path, [])  # Not by truncating: a snapshot may have a link to it.
    for name in durable.list_names(path):
        durable.remove(path / name)
