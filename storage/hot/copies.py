"""Hot copies: each new part of the last hours is also written in small blocks, to a file in `hot/`.

An hour of a large fleet does not fit the cache, and one node's series are a hundredth of their row group.
A copy goes with its part, with its process, or when it is dropped. Reads then use the part itself.
Files are removed in the background: freeing a fleet's takes seconds, for which no read or restart may wait.
"""

from __future__ import annotations

import os
import resource
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.units import HOUR_MS, MAX_TIME_MS, now_ms
from promlake.model.keys import Keys
from promlake.model.rows import Assembled

from .blocks import Blocks, pack

# Grafana shows the last six by default.
_PAST_HOURS = 6
# They take at most a fifth of the disk that the data could grow into.
_ROOM_FOR_A_BYTE = 4
_OPEN_FILES_SHARE = 0.25
_MOST_REMOVING_SECONDS = 0.2


class BlockFile:
    """A file and the list of its blocks. Both last while any reader holds this; then its path is `unused`.

    The blocks of `metrics[i]` are `first_blocks[i]:first_blocks[i + 1]`. At `address` each block's first id
    and its start in the file lie in turn, and then a last pair with the file's end.
    """

    def __init__(self, path: Path, unused: deque[Path]) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        weakref.finalize(self, os.close, self.descriptor)
        weakref.finalize(self, unused.append, path)
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.size_bytes = self.address = self._block_count = 0
        self.metrics: list[str] = []
        self.first_blocks: list[int] = []
        self._listed: list[NDArray[np.int64]] = []

    def append(self, keys: Keys, blocks: Blocks) -> bool:
        """Whether they were written."""
        content, first_series, ends = blocks
        try:
            if os.write(self.descriptor, content.data) < len(content):
                return False
        except OSError:
            return False
        names, metric_starts = keys.metric_runs
        for name, block in zip(names, first_series.searchsorted(metric_starts).tolist(), strict=False):
            if self.metrics[-1:] != [name]:
                self.metrics.append(sys.intern(name))
                self.first_blocks.append(self._block_count + block)
        starts = self.size_bytes + np.append(0, ends[:-1])
        self._listed.append(np.stack([keys.ids[first_series], starts], axis=1))
        self.size_bytes, self._block_count = self.size_bytes + len(content), self._block_count + len(starts)
        return True

    def finish(self) -> None:
        self.first_blocks.append(self._block_count)
        self._listed = [np.concatenate([*self._listed, [(0, self.size_bytes)]])]
        self.address = self._listed[0].ctypes.data


@dataclass(eq=False)
class HotCopy:
    """`file` is None once it has been dropped. One thread writes it, and then any may read."""

    hour_ms: int
    file: BlockFile | None
    make_room: Callable[[int], bool]

    def add(self, keys: Keys, rows: Assembled) -> None:
        """Series that follow the earlier ones in key order."""
        if (file := self.file) and not (
            self.make_room(self.hour_ms) and file.append(keys, pack(keys, rows, self.hour_ms))
        ):
            self.file = None

    def finish(self) -> None:
        if file := self.file:
            file.finish()


class HotCopies:
    """Those of one data directory. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self.room_bytes: Callable[[], int] = lambda: 0
        self._folder = folder
        self._unused = deque(folder / name for name in durable.list_names(folder))
        self._lock = threading.Lock()
        self._copies: weakref.WeakSet[HotCopy] = weakref.WeakSet()

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for copy in self._open() if (file := copy.file))

    def begin(self, hour: int) -> HotCopy | None:
        """None if a part of that hour does without."""
        self._remove_unused()
        if not is_hot(hour) or not self._make_room(hour * HOUR_MS, more_files=1):
            return None
        try:
            self._folder.mkdir(exist_ok=True)
            file = BlockFile(self._folder / durable.unique_name(), self._unused)
        except OSError:
            return None
        copy = HotCopy(hour * HOUR_MS, file, self._make_room)
        with self._lock:
            self._copies.add(copy)
        return copy

    def trim(self) -> None:
        """Drop those that are too old, and then the oldest while the disk is short."""
        for copy in self._open():
            if not is_hot(copy.hour_ms // HOUR_MS):
                copy.file = None
        self._make_room(MAX_TIME_MS)
        self._remove_unused()

    def drop_all(self) -> None:
        for copy in self._open():
            copy.file = None
        self._remove_unused()

    def _make_room(self, hour_ms: int, more_files: int = 0) -> bool:
        """Whether a copy of that hour may grow. Those of earlier hours give way to it."""
        most_files = _OPEN_FILES_SHARE * resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        while len(copies := self._open()) + more_files > most_files or not self._has_room():
            oldest = min(copies, key=lambda copy: copy.hour_ms, default=None)
            if oldest is None or oldest.hour_ms >= hour_ms:
                return False
            oldest.file = None
        return True

    def _remove_unused(self) -> None:
        """Some may be left for the next call, or the next start, unless the disk is short."""
        deadline = time.monotonic() + _MOST_REMOVING_SECONDS
        while self._unused and (time.monotonic() < deadline or not self._has_room()):
            with suppress(IndexError, OSError):  # Another thread may have taken the last.
                self._unused.popleft().unlink()

    def _open(self) -> list[HotCopy]:
        with self._lock:
            return [copy for copy in self._copies if copy.file is not None]

    def _has_room(self) -> bool:
        return _ROOM_FOR_A_BYTE * self.size_bytes < self.room_bytes()


def is_hot(hour: int) -> bool:
    return hour >= now_ms() // HOUR_MS - _PAST_HOURS
