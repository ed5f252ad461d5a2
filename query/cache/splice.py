"""Joins the results of two parts of a range, and makes a result fit to keep."""

from dataclasses import replace

import numpy as np

from promlake.model.labels import LabelTable
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import POINT_BYTES, SampleBlock, join_samples
from promlake.query.engine.result import QueryResult
from promlake.query.meter import Meter


def points_bytes(result: QueryResult) -> int:
    return _points(result).size_bytes


def splice(old: QueryResult, start_ms: int, new: QueryResult, new_start_ms: int, meter: Meter) -> QueryResult:
    """The old points from `start_ms` until `new_start_ms`, then all the new ones, with the new notes."""
    size_bytes = points_bytes(old) + points_bytes(new)
    meter.reserve(size_bytes)
    with meter.holding(size_bytes + POINT_BYTES * old.point_count):
        before = _points(old).where((old.ts_ms >= start_ms) & (old.ts_ms < new_start_ms)).trimmed()
        after = _points(new)
        if _are_equal(old.labels, new.labels):
            labels, rows, row_count = old.labels, after.rows, len(new)
        else:
            both = LabelTable.concatenate([old.labels.take(before.rows), new.labels])
            series = labelsets.group(both, both.names)
            before = before._replace(rows=series.ids[: len(before.rows)])
            after = after._replace(rows=series.ids[len(before.rows) :])
            labels, row_count = both.take(series.firsts), series.size
            rows = labelsets.sorted_order(labels)
            labels = labels.take(rows)
        _, offsets, ts_ms, values, histograms = join_samples(
            [before, after], rows, row_count, meter.checkpoint
        )
    return replace(new, labels=labels, offsets=offsets, ts_ms=ts_ms, values=values, histograms=histograms)


def _points(result: QueryResult) -> SampleBlock:
    return SampleBlock(np.arange(len(result)), result.offsets, result.ts_ms, result.values, result.histograms)


def _are_equal(kept: LabelTable, labels: LabelTable) -> bool:
    """`kept` is detached."""
    if kept.size != labels.size or kept.is_sparse or labels.is_sparse:
        return False
    for name in {*kept.names, *labels.names}:
        first, second = kept.column(name), labels.compact_column(name)
        if not (np.array_equal(first.codes, second.codes) and first.values.equals(second.values)):
            return False
    return True
