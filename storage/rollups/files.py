"""Writes the files of a run of rollups, and reads them back whole.

Between the two, rollups are held as `Assembled` rows whose `cells` have a column for each of `COLUMNS`.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from promlake.common import durable
from promlake.common.arrays import arrow_of, numpy_of
from promlake.model.key_streams import Block
from promlake.model.rollups import FLOAT_COLUMNS, INTEGER_COLUMNS, ROLLUP_SCHEMA, VALUE_COLUMNS, Rollups
from promlake.model.rows import Assembled
from promlake.model.tables import KEY_FIELDS, Table
from promlake.storage.catalog.rollup_listing import RUN_KEY, RollupFile
from promlake.storage.layout import PartLocation
from promlake.storage.parquet.columns import value_cells, value_column
from promlake.storage.parquet.encodings import choose_rollup_encodings
from promlake.storage.parquet.part_writer import PartWriter
from promlake.storage.parquet.parts import Footer, PartFile, read_keyed_columns

COLUMNS = (*INTEGER_COLUMNS, *FLOAT_COLUMNS)
GROUP_ROWS = 32 * 1024
FILE_GROUPS = 32  # Each has 18 columns in the footer, and a query of a year opens 365 footers.


class RollupWriter(PartWriter):
    def __init__(self, day: int, width_ms: int, metric: str | None, hours: int, folder: Path) -> None:
        super().__init__(PartLocation(Table.SAMPLES, day * 24), folder)
        self._width_ms = width_ms
        # Packing a day holds a group of each of its hours.
        self._group_rows = GROUP_ROWS if hours.bit_count() > 1 else GROUP_ROWS // 4
        self._file_groups = FILE_GROUPS
        self._payload_fields = list(ROLLUP_SCHEMA)[len(KEY_FIELDS) :]
        run = {"name": durable.unique_name(), "metric": metric, "hours": hours}
        self._key_values = {RUN_KEY: orjson.dumps(run)}

    def finish_run(self) -> tuple[RollupFile, ...]:
        return tuple(RollupFile.of_part(part, self._width_ms) for part in self.finish())

    def _encode(self, rows: Assembled) -> tuple[list[pa.Array], dict[str, Any]]:
        cells = dict(zip(COLUMNS, np.ascontiguousarray(rows.cells.T), strict=True))
        columns = [
            *(arrow_of(cells[name]) for name in INTEGER_COLUMNS),
            *(
                value_column(cells[name]) if name in VALUE_COLUMNS else arrow_of(cells[name].view(np.float64))
                for name in FLOAT_COLUMNS
            ),
        ]
        return columns, choose_rollup_encodings({name: cells[name] for name in FLOAT_COLUMNS})


def as_rows(rollups: Rollups) -> Assembled:
    cells = np.stack([rollups.columns[name].view(np.int64) for name in COLUMNS], axis=1)
    return Assembled(rollups.offsets, rollups.ts_ms, cells, None)


def read_group(file: RollupFile, path: PartFile, footer: Footer, group: int) -> Block:
    keys, offsets, columns = read_keyed_columns(file, path, footer, group, COLUMNS)
    integers_of = functools.partial(numpy_of, dtype=np.int64)
    cells = {name: (value_cells if name in VALUE_COLUMNS else integers_of)(columns[name]) for name in COLUMNS}
    return keys, as_rows(Rollups(offsets, integers_of(columns["ts"]), cells))
