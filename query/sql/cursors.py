"""What a connection of `connect` holds between queries: a reader for each cursor's latest."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promlake.common.errors import BadInputError, RetryLaterError
from promlake.common.units import MIB
from promlake.query.engine.engine import Engine, Grid, QueryResult
from promlake.query.meter import Meter
from promlake.query.promql.parser import parse
from promlake.storage.bucket.query_node.query_directory import refuse_query_directory
from promlake.storage.directory_reader import DirectoryReaders
from promlake.storage.read.reader import Reader

from .relations import Scans
from .scans import Scan
from .source.reader_source import ReaderSource

if TYPE_CHECKING:
    from promlake.storage.bucket.settings import BucketSettings

# A reader lasts until its cursor's next query. Nothing tells of a closed cursor, so the oldest go.
_MAX_CURSORS = 16
# It is in TMPDIR, and so smaller than a server's.
_DEFAULT_CACHE_BYTES = 256 * MIB


class Cursors:
    """Thread-safe. Its readers hold only memory, and all else is freed with the connection."""

    def __init__(
        self, location: str | os.PathLike[str], settings: Mapping[str, Any], on_gap: Callable[[str], None]
    ) -> None:
        self._on_gap = on_gap
        self._lock = threading.Lock()
        self._latest: dict[int, tuple[str, Scans]] = {}
        self.scratch = tempfile.mkdtemp(prefix="promlake-sql-")
        resources = ExitStack()
        resources.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        weakref.finalize(self, _free, resources, os.getpid())
        self._engine = resources.enter_context(closing(Engine()))
        self._open_reader: Callable[[], Reader]
        if isinstance(location, str) and "://" in location:
            from promlake.storage.bucket.query_node.merged_store import MergedStore

            lake = MergedStore(_lake_settings(location, settings), Path(self.scratch, "lake"))
            self._open_reader = resources.enter_context(closing(lake)).reader
        else:
            self._open_reader = DirectoryReaders(Path(location).resolve(), **settings).current
            refuse_query_directory(Path(location).resolve())

    def scans_of(self, cursor: int, query: str) -> Scans:
        with self._lock:
            if cursor not in self._latest or query not in ("", self._latest[cursor][0]):
                self._latest.pop(cursor, None)
                if len(self._latest) == _MAX_CURSORS:
                    del self._latest[next(iter(self._latest))]
                reader = self._open_reader()
                source = ReaderSource(reader, Meter(), partial(_evaluate, self._engine, reader))
                self._latest[cursor] = (query, Scans(partial(_ask, source, self._on_gap, set())))
            return self._latest[cursor][1]

    def scan_numbered(self, number: int) -> Scan:
        for _, scans in list(self._latest.values()):
            if number in scans.by_number:
                return scans.by_number[number]
        raise RetryLaterError(f"more than {_MAX_CURSORS} cursors are in use: run the query again")


def _ask(source: ReaderSource, on_gap: Callable[[str], None], told: set[str], *question: Any) -> Any:
    answer = source.ask(*question)
    for gap in source.ask("gaps"):
        if gap not in told:
            on_gap(gap)
            told.add(gap)
    return answer


def _evaluate(
    engine: Engine, reader: Reader, query: str, start_ms: int, end_ms: int, step_ms: int
) -> QueryResult:
    return engine.prepare(reader, parse(query), Grid.range(start_ms, end_ms, step_ms), Meter()).run()


def _free(resources: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # Not from a forked child.
        resources.close()


def _lake_settings(url: str, given: Mapping[str, Any]) -> BucketSettings:
    from pydantic import ValidationError

    from promlake.storage.bucket.settings import BucketSettings

    try:
        return BucketSettings.model_validate(
            {"object_cache_size": _DEFAULT_CACHE_BYTES, **given, "role": "query", "object_store": url}
        )
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, one['loc']))}: {one['msg'].removeprefix('Value error, ')}"
            for one in error.errors()
        )
        raise BadInputError("; ".join(problems)) from None
