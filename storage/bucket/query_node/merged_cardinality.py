"""Adds up several writers' counts of series, so that a series that more than one has counts once.

Listing every series would take too much memory. But writers mostly have targets of their own, so some label,
such as `instance`, has few values in common between them. Only series with those values are compared.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from promlake.common import work
from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.errors import OverLimitError
from promlake.model.keys import group_fingerprints
from promlake.model.labels import LabelColumn, LabelTable
from promlake.model.matchers import Matcher, MatchOp, Selector, intersect
from promlake.storage.index.cardinality import SeriesCounts, cardinality_of_pairs

from .time_slices import TimeSlice

MOST_COMPARED_SERIES = 100_000
_COMPARED_SERIES_BYTES = 512
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


def merged_cardinality(
    time_slices: Sequence[TimeSlice], selectors: Sequence[Selector], warn: Callable[[str], None]
) -> SeriesCounts:
    """Of one time slice for each writer or HA pair."""
    counted = [each.reader.cardinality(each.start_ms, each.end_ms, selectors) for each in time_slices]
    series, pairs = sum(each.series for each in counted), [each.pairs for each in counted]
    if sum(each.series > 0 for each in counted) < 2:
        return cardinality_of_pairs(series, pairs)
    with work.holding(4 * sum(table.nbytes for table in pairs)):
        suspects, matcher = _suspects([each for each in counted if each.series])
    if not suspects:
        return cardinality_of_pairs(series, pairs)
    if matcher is not None:
        with suppress(OverLimitError), work.holding(suspects * _COMPARED_SERIES_BYTES):
            repeats = _repeats(time_slices, intersect([(matcher,)], selectors))
            return cardinality_of_pairs(series - repeats.size, [*pairs, _negative_counts(repeats)])
    warn(
        f"The counts of series are upper bounds: up to {suspects:,} of them may be of series that went to "
        "several writers, which is too many to compare. Give writers with the same series one writer_group."
    )
    return cardinality_of_pairs(series, pairs)


def _suspects(counted: Sequence[SeriesCounts]) -> tuple[int, Matcher | None]:
    """How many series several writers may have, and a matcher for them unless they are too many."""

    def joined(column: str) -> pa.Array:
        return pa.concat_arrays([chunk for each in counted for chunk in each.pairs[column].chunks])

    names, values = LabelColumn.from_strings(joined("name")), LabelColumn.from_strings(joined("value"))
    counts = numpy_of(joined("series"), np.int64)
    keys = names.codes.astype(np.int64) * len(values.values) + values.codes
    _, pair_of_row, writers_of_pair = np.unique(keys, return_inverse=True, return_counts=True)
    is_common = writers_of_pair[pair_of_row] > 1

    # For each writer and label, the series that lack it. They have the empty value in common.
    lacking = np.repeat([[each.series] for each in counted], len(names.values), axis=1)
    writers = np.repeat(np.arange(len(counted)), [len(each.pairs) for each in counted])
    np.subtract.at(lacking, (writers, names.codes), counts)
    suspects = np.where(np.count_nonzero(lacking, axis=0) > 1, lacking.sum(axis=0), 0)
    is_empty_common = suspects > 0
    np.add.at(suspects, names.codes[is_common], counts[is_common])

    used = np.unique(names.codes)
    name = int(used[suspects[used].argmin()])
    if suspects[name] > MOST_COMPARED_SERIES:
        return int(suspects[name]), None
    codes = np.unique(values.codes[is_common & (names.codes == name)])
    common = values.values.take(arrow_of(codes)).to_pylist() + [""] * int(is_empty_common[name])
    pattern = "|".join(_PUNCTUATION.sub(r"\\\g<0>", value) for value in common)
    return int(suspects[name]), Matcher(names.values[name].as_py(), MatchOp.REGEX, pattern)


def _repeats(time_slices: Sequence[TimeSlice], selectors: Sequence[Selector]) -> LabelTable:
    """A series' labels for each time that it is found after the first."""
    found = [each.reader.find(selectors, each.start_ms, each.end_ms, None) for each in time_slices]
    fingerprints = np.concatenate([each.fingerprints for each in found])
    later = np.delete(np.arange(len(fingerprints)), group_fingerprints(fingerprints)[1])
    return LabelTable.concatenate([each.labels for each in found]).take(later)


def _negative_counts(labels: LabelTable) -> pa.Table:
    rows = labels.to_rows()
    pairs, counts = np.unique(rows.pairs, return_counts=True)
    names, values = (texts.take(arrow_of(pairs)) for texts in (rows.names, rows.values))
    return pa.table({"name": names, "value": values, "series": arrow_of(-counts)})
