"""Writes sorted rows as parts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from promlake.common import durable
from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.units import MAX_TIME_MS, MIB, MIN_TIME_MS
from promlake.model.keys import Keys
from promlake.model.labels import LabelColumn
from promlake.model.rows import Assembled
from promlake.model.tables import KEY_FIELDS, PAYLOADS, TIMESTAMP, Table
from promlake.storage.hot.copies import HotCopies, HotCopy
from promlake.storage.layout import PartLocation

from .assembly import ParquetFileWriter
from .columns import value_column
from .encodings import choose_encodings
from .parts import FOOTER_KEY, FOOTER_VERSION, Part

# Smaller groups make one node's panel cheaper to read, and compress worse.
GROUP_ROWS = {Table.SAMPLES: 96 * 1024, Table.HISTOGRAMS: 16 * 1024, Table.EXEMPLARS: 16 * 1024}
# A reader parses a whole footer to reach any group.
FILE_GROUPS = 256


class PartWriter:
    """Takes series in key order, and cuts them into row groups and files in `folder`."""

    def __init__(self, location: PartLocation, folder: Path, hot_copies: HotCopies | None = None) -> None:
        self._hot_copies = hot_copies if location.table is Table.SAMPLES else None
        self._hot_copy: HotCopy | None = None
        self._location = location
        self._folder = folder
        self._group_rows = GROUP_ROWS[location.table]
        self._file_groups = FILE_GROUPS
        self._payload_fields = list(PAYLOADS[location.table])
        self._key_values: dict[str, bytes] = {}
        self._waiting: list[tuple[Keys, Assembled]] = []
        self._waiting_rows = 0
        self._file: ParquetFileWriter | None = None
        self._groups: list[list[str | int]] = []
        self._span_ms = (MAX_TIME_MS, MIN_TIME_MS)
        self._parts: list[Part] = []

    def add(self, keys: Keys, rows: Assembled) -> None:
        """`rows` must be without gaps, as `assemble` gives them. Series without rows are skipped."""
        if len(rows.ts_ms) == 0:
            return
        filled = np.flatnonzero(np.diff(rows.offsets))
        if len(filled) < len(keys):
            keys = keys.take(filled)
            rows = rows._replace(offsets=np.append(rows.offsets[filled], len(rows.ts_ms)))
        self._waiting.append((keys, rows))
        self._waiting_rows += len(rows.ts_ms)
        if self._waiting_rows >= 2 * self._group_rows:
            self._write_groups(keep_rows=self._group_rows)

    def finish(self) -> list[Part]:
        """The parts, each synced."""
        if self._waiting:
            self._write_groups(keep_rows=0)
        self._close_file()
        return self._parts

    def abandon(self) -> None:
        """Release the open file. The caller removes the folder."""
        file, self._file, self._hot_copy = self._file, None, None
        if file is not None:
            file.abandon()

    def _write_groups(self, keep_rows: int) -> None:
        keys, rows = _concatenate(self._waiting)
        offsets, codes = rows.offsets, keys.metrics.codes
        first = 0
        while offsets[-1] - offsets[first] > keep_rows:
            end = min(int(offsets.searchsorted(offsets[first] + self._group_rows)), len(keys))
            # End with a metric where that wastes little, so that a query decodes less of its neighbours.
            if end < len(keys):
                metric_start = int(codes.searchsorted(codes[end]))
                if offsets[metric_start] - offsets[first] >= self._group_rows // 2:
                    end = metric_start
            self._write_group(keys.take(slice(first, end)), rows.of_series(first, end))
            first = end
        self._waiting_rows = int(offsets[-1] - offsets[first])
        self._waiting = (
            [(keys.take(slice(first, None)), rows.of_series(first, len(keys)))] if first < len(keys) else []
        )

    def _write_group(self, keys: Keys, rows: Assembled) -> None:
        lengths = np.diff(rows.offsets)
        metrics = keys.metrics.compact()
        columns = [
            pa.DictionaryArray.from_arrays(
                arrow_of(np.repeat(metrics.codes - (metrics.codes[0] > 0), lengths)),
                # Readers take every value in a dictionary for one that the group holds.
                metrics.values[int(metrics.codes[0] > 0) :],
                safe=False,
            ),
            arrow_of(np.repeat(keys.ids, lengths)),
            arrow_of(rows.ts_ms).view(TIMESTAMP),
        ]
        file = self._file or self._open_file()
        payload, encodings = self._encode(rows)
        file.write_group([*columns, *payload], encodings)
        if self._hot_copy is not None:
            self._hot_copy.add(keys, rows)
        # Its first metric and id, its last metric and id, its series and its rows.
        self._groups.append([*keys[0], *keys[-1], len(keys), len(rows.ts_ms)])
        self._span_ms = (
            min(self._span_ms[0], int(rows.ts_ms[rows.offsets[:-1]].min())),
            max(self._span_ms[1], int(rows.ts_ms[rows.offsets[1:] - 1].max())),
        )
        if len(self._groups) == self._file_groups:
            self._close_file()

    def _encode(self, rows: Assembled) -> tuple[list[pa.Array], dict[str, Any]]:
        """The columns that follow the key, and the encodings of all."""
        payload = [value_column(rows.cells)] if rows.payload is None else rows.payload_rows().columns
        return payload, choose_encodings(rows, self._location.is_sealed)

    def _open_file(self) -> ParquetFileWriter:
        metric = pa.field("metric", pa.dictionary(pa.int32(), pa.string()), nullable=False)
        schema = pa.schema([metric, *KEY_FIELDS[1:], *self._payload_fields])
        options = {
            "compression": "zstd",
            "use_dictionary": ["metric"],
            "write_statistics": ["metric", "series_id", "ts"],
            "write_page_checksum": True,
            "data_page_size": 8 * MIB,
            "max_rows_per_page": 1 << 20,
            "write_batch_size": 16384,
            "store_schema": False,
            "sorting_columns": [pq.SortingColumn(column) for column in range(3)],
        }
        self._file = ParquetFileWriter(self._folder / self._location.new_name(), schema, options)
        self._hot_copy = self._hot_copies.begin(self._location.hour) if self._hot_copies else None
        return self._file

    def _close_file(self) -> None:
        if self._file is None:
            return
        min_ts_ms, max_ts_ms = self._span_ms
        ours = {"version": FOOTER_VERSION, "min_ts": min_ts_ms, "max_ts": max_ts_ms, "groups": self._groups}
        self._file.finish({FOOTER_KEY: orjson.dumps(ours), **self._key_values})
        path = self._file.path
        self._file, self._groups, self._span_ms = None, [], (MAX_TIME_MS, MIN_TIME_MS)
        part = Part.of_file(self._location, path, durable.file_checksum(path))
        if self._hot_copy is not None:
            self._hot_copy.finish()
        self._parts.append(replace(part, hot_copy=self._hot_copy))


def _concatenate(blocks: list[tuple[Keys, Assembled]]) -> tuple[Keys, Assembled]:
    if len(blocks) == 1:
        return blocks[0]
    keys = Keys(
        LabelColumn.concatenate([keys.metrics for keys, _ in blocks]),
        np.concatenate([keys.ids for keys, _ in blocks]),
    )
    offsets = offsets_of(np.concatenate([np.diff(rows.offsets) for _, rows in blocks]))
    ts_ms = np.concatenate([rows.ts_ms for _, rows in blocks])
    if blocks[0][1].payload is None:
        return keys, Assembled(offsets, ts_ms, np.concatenate([rows.cells for _, rows in blocks]), None)
    payload = pa.concat_batches([rows.payload_rows() for _, rows in blocks])
    return keys, Assembled(offsets, ts_ms, np.arange(len(ts_ms)), payload)
