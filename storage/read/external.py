"""What another process needs, beyond the public folders, to see all that a directory's server acknowledged.

It takes no lock, writes nothing and compiles nothing. Rows move from the log to recent files to the public
folders, and reach each before they leave the last. So whoever opens a view and then lists the public
folders misses none. Of rows with one id and time, the sealed one wins, then the lower sequence, then the log.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from promlake.common import durable
from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.errors import DamagedFileError, RetryLaterError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS
from promlake.model.batch import MetricMetadata
from promlake.model.tables import SERIES_SCHEMA, Table
from promlake.storage.catalog.metadata import read_metadata
from promlake.storage.catalog.tombstones import Tombstone, read_tombstones
from promlake.storage.index.series_table import carried_series, series_of_record
from promlake.storage.layout import PARQUET, Layout, PartLocation
from promlake.storage.wal.log import DamagedRecord, opened_log, read_log
from promlake.storage.wal.records import CarriedRecord, MetadataRecord, PointsRecord, SeriesRecord

_ATTEMPTS = 20
_DATED_SCHEMA = SERIES_SCHEMA.insert(0, pa.field("date", pa.date32(), nullable=False))


class UnsealedFile(NamedTuple):
    """`path` stays readable, in this process, while the view is open."""

    path: str
    name: str
    table: Table
    hour: int
    sequence: int


class View:
    def __init__(self, layout: Layout, stack: ExitStack) -> None:
        self.tombstones: list[Tombstone] = []
        self.metadata: dict[str, MetricMetadata] = {}
        self.metadata_damage: str | None = None
        self._layout = layout
        self._series: list[SeriesRecord] = []
        self._carried: dict[int, list[CarriedRecord]] = {}
        # The rows that are only in the log, in arrival order and with any repeats.
        self.points: dict[Table, list[PointsRecord]] = {table: [] for table in Table}
        self.damaged_spans_ms: list[tuple[int, int]] = []
        self.damaged_log_files: set[str] = set()
        with suppress(FileNotFoundError):
            self.tombstones = list(read_tombstones(layout.tombstones, pending_only=True))
        with opened_log(layout.log) as files:
            try:
                with suppress(FileNotFoundError):
                    self.metadata = read_metadata(layout.metadata)
            except DamagedFileError as error:
                self.metadata_damage = str(error)
            for name, record in ((file.name, record) for file in files for record in read_log(file)):
                if isinstance(record, PointsRecord):
                    self.points[record.table].append(record)
                elif isinstance(record, SeriesRecord):
                    self._series.append(record)
                elif isinstance(record, CarriedRecord):
                    self._carried.setdefault(record.day, []).append(record)
                elif isinstance(record, MetadataRecord):
                    self.metadata.update(record.entries)
                elif isinstance(record, DamagedRecord):
                    self.damaged_spans_ms.append(record.span_ms or (MIN_TIME_MS, MAX_TIME_MS))
                    self.damaged_log_files.add(Path(name).name)
        days = sorted(layout.days_in("recent"))
        self._recent = [file for day in days for file in _open_recent(layout, day, stack)]

    def unsealed_files(self, table: Table) -> list[UnsealedFile]:
        return [file for file in self._recent if file.table == table]

    def logged_span(self, table: Table) -> tuple[int, int] | None:
        """The first and last time among the rows that are in the log."""
        records = self.points[table]
        return (min(r.min_ts_ms for r in records), max(r.max_ts_ms for r in records)) if records else None

    def logged_series_days(self) -> set[int]:
        return {record.day for record in self._series}.union(self._carried)

    def logged_series(self) -> pa.Table:
        """It may repeat rows of `series/`, and its own."""
        dated = [(record.day, series_of_record(record)) for record in self._series]
        dated += [(day, series) for day in self._carried for series in self._carried_series(day)]
        batches = []
        for day, series in dated:
            dates = arrow_of(np.full(len(series), day, np.int32)).view(pa.date32())
            batches.append(pa.record_batch([dates, *series.columns], schema=_DATED_SCHEMA))
        return pa.Table.from_batches(batches, _DATED_SCHEMA)

    def _carried_series(self, day: int) -> list[pa.RecordBatch]:
        records = self._carried[day]
        with suppress(FileNotFoundError):
            found = list(carried_series(records, self._layout.series(day - 1).glob("*" + PARQUET)))
            # Series that leave the day before are first logged again, but perhaps after this view was taken.
            known = [numpy_of(series["series_id"], np.int64) for series in found]
            known += [record.ids for record in self._series if record.day == day]
            if known and np.isin(np.concatenate([r.ids for r in records]), np.concatenate(known)).all():
                return found
        raise RetryLaterError("The server rewrote a file while it was being read. Try again.")


@contextmanager
def open_view(directory: Path) -> Iterator[View]:
    layout = Layout(Path(directory).absolute())
    layout.require_readable()
    with ExitStack() as stack:
        yield View(layout, stack)


def _open_recent(layout: Layout, day: int, stack: ExitStack) -> list[UnsealedFile]:
    folder = layout.recent(day)
    for _ in range(_ATTEMPTS):
        with ExitStack() as attempt, suppress(FileNotFoundError):
            names, opened = durable.list_names(folder), []
            for name in names:
                if (location := PartLocation.of_recent(day, name)) is not None:
                    descriptor = os.open(folder / name, os.O_RDONLY)
                    attempt.callback(os.close, descriptor)
                    table, hour, sequence, _ = location
                    opened.append(UnsealedFile(f"/dev/fd/{descriptor}", name, table, hour, sequence))
            # A listing is not atomic, so one that raced a merge could lack both its inputs and its output.
            if names == durable.list_names(folder):
                stack.enter_context(attempt.pop_all())
                return opened
    raise RetryLaterError(f"The files in {folder} keep changing. Try again.")
