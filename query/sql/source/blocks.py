"""Series and their rows as the blocks that `scan_request` describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, offsets_of
from promlake.model.labels import METRIC_NAME, LabelColumn, LabelTable
from promlake.model.tables import LABEL_MAP
from promlake.query.sql.scan_request import BLOCK_SIZES, ScanRequest

# More would make a block of `labels` large.
MOST_SERIES = 8192


class Rows(NamedTuple):
    """Series `i` has `offsets[i]:offsets[i + 1]` of each column. One of them is `ts`."""

    offsets: NDArray[np.int64]
    columns: dict[str, NDArray[Any]]

    def where(self, is_kept: NDArray[np.bool_]) -> "Rows":
        if is_kept.all():
            return self
        columns = {name: column[is_kept] for name, column in self.columns.items()}
        return Rows(offsets_of(is_kept)[self.offsets], columns)


def block_of(
    offsets: NDArray[np.int64], of_series: Mapping[str, pa.Array], of_rows: Mapping[str, pa.Array]
) -> pa.RecordBatch:
    lists = {name: pa.LargeListArray.from_arrays(arrow_of(offsets), rows) for name, rows in of_rows.items()}
    return pa.record_batch({BLOCK_SIZES: arrow_of(np.diff(offsets)), **of_series, **lists})


def label_columns(labels: LabelTable, first: int, end: int, request: ScanRequest) -> dict[str, pa.Array]:
    """Those that the request has, for a range of the series."""
    columns = {}
    for column in request.columns:
        if column == "labels":
            columns[column] = _label_maps(labels, first, end)
        elif column in request.labels:
            found = labels.column(request.labels[column]).take(slice(first, end))
            columns[column] = text_column(found, has_nulls=column != "metric")
    return columns


def text_column(column: LabelColumn, has_nulls: bool = True) -> pa.DictionaryArray:
    column = column.compact()
    values = pa.concat_arrays([pa.nulls(1, pa.string()), column.values[1:]]) if has_nulls else column.values
    return pa.DictionaryArray.from_arrays(arrow_of(column.codes), values, safe=False)


def _label_maps(labels: LabelTable, first: int, end: int) -> pa.MapArray:
    rows = labels.rows(np.arange(first, end)).with_names(METRIC_NAME.__ne__)
    offsets, pairs = arrow_of(rows.offsets.astype(np.int32)), arrow_of(rows.pairs)
    return pa.MapArray.from_arrays(offsets, rows.names.take(pairs), rows.values.take(pairs), LABEL_MAP)
