"""Which metrics, labels and label values make up the most series."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of, numpy_of, text_scalar
from promlake.model.labels import METRIC_NAME, ONLY_EMPTY, sorted_dictionary, string_bytes

from .segment import Segment


@dataclass(frozen=True)
class SeriesCounts:
    """The tables are unsorted. A label's `bytes` is the length of its values, summed over its series."""

    series: int
    label_pairs: int
    metrics: pa.Table  # metric, series
    labels: pa.Table  # name, values, bytes, series
    pairs: pa.Table  # name, value, series


def count_cardinality(
    matches: Iterable[tuple[Segment, NDArray[np.int64]]], checkpoint: Callable[[], None]
) -> SeriesCounts:
    series = 0
    counted = []
    for segment, rows in matches:
        series += len(rows)
        pair_counts = segment.count_pairs(rows)
        used = np.flatnonzero(pair_counts)
        names, places = segment.pairs(used)
        values = segment.fields["values"]
        text_bytes = int(string_bytes(names, places).sum() + string_bytes(values, used).sum())
        # They are copied again to be joined, made distinct and sorted.
        work.reserve(4 * text_bytes + 64 * len(used))
        names, values = names.take(arrow_of(places)), values.take(arrow_of(used))
        counted.append(pa.table({"name": names, "value": values, "series": arrow_of(pair_counts[used])}))
    checkpoint()
    return cardinality_of_pairs(series, counted)


def cardinality_of_pairs(series: int, counted: Sequence[pa.Table]) -> SeriesCounts:
    """From tables like `SeriesCounts.pairs`, of series that differ."""
    batches = [batch for table in counted for batch in table.to_batches() if batch.num_rows]
    names, values = ([ONLY_EMPTY[:0], *(batch[name] for batch in batches)] for name in ("name", "value"))
    counts = [np.empty(0, np.int64), *(numpy_of(batch["series"], np.int64) for batch in batches)]
    name_codes, distinct_names = sorted_dictionary(pa.concat_arrays(names))
    value_codes, distinct_values = sorted_dictionary(pa.concat_arrays(values))
    stride = max(len(distinct_values), 1)
    keys, numbers = np.unique(name_codes.astype(np.int64) * stride + value_codes, return_inverse=True)
    totals = _sums(numbers, np.concatenate(counts))
    pair_names = keys // stride
    pair_values = distinct_values.take(arrow_of(keys % stride))
    pair_bytes = totals * numpy_of(pc.binary_length(pair_values), np.int32)
    pairs = pa.table(
        {"name": distinct_names.take(arrow_of(pair_names)), "value": pair_values, "series": arrow_of(totals)}
    )
    labels = pa.table(
        {
            "name": distinct_names,
            "values": arrow_of(np.bincount(pair_names)),
            "bytes": arrow_of(_sums(pair_names, pair_bytes)),
            "series": arrow_of(_sums(pair_names, totals)),
        }
    )
    metrics = pairs.filter(pc.equal(pairs["name"], text_scalar(METRIC_NAME))).select(["value", "series"])
    return SeriesCounts(series, len(keys), metrics.rename_columns(["metric", "series"]), labels, pairs)


def _sums(groups: NDArray[np.int64], amounts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.bincount(groups, amounts).astype(np.int64)
