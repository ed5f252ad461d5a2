"""A slice of one writer's time, read either from the bucket or from the writer itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.model.keys import Keys
from promlake.model.labels import LabelRows, LabelTable
from promlake.model.matchers import Selector
from promlake.model.rows import Assembled, Piece
from promlake.model.tables import Table
from promlake.storage.bucket.calls.messages import Message, key_arrays
from promlake.storage.bucket.calls.writer_client import WriterClient
from promlake.storage.catalog.tombstones import selector_entries
from promlake.storage.index.cardinality import SeriesCounts, cardinality_of_pairs
from promlake.storage.read.lives import Lives
from promlake.storage.read.scanner import Scanner
from promlake.storage.read.stored_reader import StoredReader

# A request for rows names each series, and must stay well within max_request_size.
_KEYS_A_CALL = 64 * 1024


class FoundSeries(NamedTuple):
    """The series that a time slice has for some selectors. The next three fields go with the keys.

    `may_use_rollups` is false for a writer's open hours, unless some of their samples have expired.
    """

    keys: Keys
    fingerprints: NDArray[np.uint64]
    labels: LabelTable
    lives: Callable[[], Lives]
    rows: Scanner | _WriterRows
    may_use_rollups: bool = True


class BucketReader(StoredReader):
    def find(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None
    ) -> FoundSeries:
        series = self.matched_series(selectors, start_ms, end_ms, limit)
        lives = functools.cache(lambda: self.lives(selectors, start_ms, end_ms, series.keys))
        return FoundSeries(
            series.keys, series.fingerprints(), series.labels(slice(None)), lives, self.scanner
        )


@dataclass(eq=False)
class WriterReader:
    """The writer's warnings go to `_warnings`, except its published gaps, which a partner may fill."""

    _client: WriterClient
    _checkpoint: Callable[[], None]
    _warnings: set[str]
    _gaps: Container[str]

    def find(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None
    ) -> FoundSeries:
        answer = self._about("series", selectors, start_ms, end_ms, limit=limit)
        labels = LabelRows(
            answer.numbers("label_offsets", np.int64),
            answer.numbers("label_pairs", np.int32),
            answer.arrays["label_names"],
            answer.arrays["label_values"],
        )
        rows = _WriterRows(self, answer.header["rows"], max(end_ms - start_ms + 1, 1))
        fingerprints = answer.numbers("fingerprints", np.uint64).reshape(-1, 2)
        lives = functools.partial(Lives.within, len(fingerprints), start_ms, end_ms)
        return FoundSeries(
            answer.series_keys(),
            fingerprints,
            LabelTable.from_rows(labels),
            lives,
            rows,
            answer.header["expired"],
        )

    def count_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, stop_after: int | None = None
    ) -> int:
        return int(self._about("count", selectors, start_ms, end_ms, limit=stop_after).header["count"])

    def label_names(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[str]:
        return list(self._about("label_names", selectors, start_ms, end_ms).header["names"])

    def label_values(
        self, name: str, selectors: Sequence[Selector], start_ms: int, end_ms: int
    ) -> pa.StringArray:
        return self._about("label_values", selectors, start_ms, end_ms, name=name).arrays["values"]

    def cardinality(self, start_ms: int, end_ms: int, selectors: Sequence[Selector] = ()) -> SeriesCounts:
        answer = self._about("cardinality", selectors, start_ms, end_ms)
        return cardinality_of_pairs(answer.header["series"], [pa.table(answer.arrays)])

    def ask(self, operation: str, message: Message) -> Message:
        answer = self._client.ask(operation, message, self._checkpoint)
        self._warnings.update(
            f"At {self._client}: {text}" for text in answer.header["warnings"] if text not in self._gaps
        )
        return answer

    def _about(
        self, operation: str, selectors: Sequence[Selector], start_ms: int, end_ms: int, **more: Any
    ) -> Message:
        header = {"selectors": selector_entries(selectors), "span_ms": [start_ms, end_ms], **more}
        return self.ask(operation, Message(header))


class _WriterRows(NamedTuple):
    """`estimates` are for all that was found, over `span_ms`."""

    writer: WriterReader
    estimates: dict[str, float]
    span_ms: int

    def pieces(
        self, table: Table, keys: Keys, targets: NDArray[np.int64], start_ms: int, end_ms: int
    ) -> list[Piece]:
        pieces = []
        for first in range(0, len(keys) if table in self.estimates else 0, _KEYS_A_CALL):
            some = slice(first, first + _KEYS_A_CALL)
            header = {"table": table, "span_ms": [int(start_ms), int(end_ms)]}
            answer = self.writer.ask("rows", Message(header, key_arrays(keys.take(some))))
            offsets, ts_ms = answer.numbers("offsets", np.int64), answer.numbers("ts", np.int64)
            if not len(ts_ms):
                continue
            if "payload" in answer.arrays:
                payload = pa.RecordBatch.from_struct_array(answer.arrays["payload"])
                rows = Assembled(offsets, ts_ms, np.arange(len(ts_ms)), payload)
            else:
                rows = Assembled(offsets, ts_ms, answer.numbers("cells", np.int64), None)
            pieces.append(rows.piece(0, len(offsets) - 1, targets[some]))
        return pieces

    def might_hold(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> bool:
        return table in self.estimates

    def estimate_rows(self, table: Table, keys: Keys, start_ms: int, end_ms: int) -> float:
        return self.estimates.get(table, 0.0) * min((end_ms - start_ms + 1) / self.span_ms, 1.0)


class TimeSlice(NamedTuple):
    reader: BucketReader | WriterReader
    start_ms: int
    end_ms: int

    def clip(self, start_ms: int, end_ms: int) -> tuple[int, int] | None:
        start_ms, end_ms = max(start_ms, self.start_ms), min(end_ms, self.end_ms)
        return (start_ms, end_ms) if start_ms <= end_ms else None
