"""A Ray worker's own view of the bucket, and what one query's tasks share of it."""

import fcntl
import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from promlake.model.matchers import intersect
from promlake.query.engine.timing import SelectorRange
from promlake.query.meter import Meter
from promlake.storage.bucket.query_node.merged_reader import MergedReader
from promlake.storage.bucket.query_node.merged_selection import MergedSelection
from promlake.storage.bucket.query_node.merged_store import MergedStore

from .shards import SeriesRange, Shard
from .tasks import MissingData, ShardTask

_FOLDER_PREFIX = "promlake-ray-"


class WorkerStore:
    """For one thread. A query's reader opens after the server's did, so it sees at least as much."""

    def __init__(self, access: bytes, cache_folder: Path) -> None:
        self.access = access
        settings, only_writer = pickle.loads(access)
        self._store = MergedStore(settings, cache_folder, only_writer=only_writer)
        self._meter = Meter()
        self._query = ""
        self._reader: MergedReader | None = None
        self._selected: tuple[SelectorRange, MergedSelection] | None = None

    def close(self) -> None:
        self._store.close()

    def series_of(self, task: ShardTask, meter: Meter) -> tuple[Shard, SeriesRange]:
        """Without the series that have no rows near the shard's steps, since their labels are not known."""
        shard, wanted = task.shard, task.shard.wanted
        assert wanted is not None
        wanted = SelectorRange(wanted.selector, *shard.selected_ms)
        self._meter = meter
        if self._reader is None or task.query != self._query:
            self.forget_query()
            self._query, self._reader = task.query, self._store.reader(lambda: self._meter.checkpoint())
        if self._selected is None or self._selected[0] != wanted:
            self._selected = None
            selectors = intersect([wanted.selector.matchers], task.within)
            self._selected = wanted, self._reader.select(selectors, *shard.selected_ms)
        selection = self._selected[1]
        own = selection.only(task.fingerprints)
        if not (is_here := own.is_present).all():
            own = selection.only(task.fingerprints[is_here])
        return shard._replace(targets=shard.targets[is_here]), SeriesRange(own, 0, len(own))

    @property
    def selected_series(self) -> int:
        return 0 if self._selected is None else len(self._selected[1])

    def missing(self) -> MissingData:
        assert self._reader is not None
        return MissingData.of(self._reader)

    def forget_query(self) -> None:
        self._reader = self._selected = None


def claim_cache_folder() -> Path:
    """This process's, locked until it ends. Ray kills its workers, so each removes what others left."""
    parent = Path(tempfile.gettempdir())
    for left in parent.glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            descriptor = _lock(left)
            if os.fstat(descriptor).st_uid == os.getuid():
                shutil.rmtree(left, ignore_errors=True)
            os.close(descriptor)
    # Under another name until it is locked.
    fresh = Path(tempfile.mkdtemp(prefix=f".{_FOLDER_PREFIX}", dir=parent))
    _lock(fresh)
    return fresh.rename(parent / fresh.name.removeprefix("."))


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
