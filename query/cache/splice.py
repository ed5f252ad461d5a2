"""Joins the results of two parts of a range, and makes a result fit to keep."""

import numpy as np

from promlake.model.labels import LabelTable
from promlake.model.rows import Assembled, Piece, assemble
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import HistogramPool, Rows, SampleBlock
from promlake.query.engine.result import QueryResult
from promlake.query.meter import Meter


def points_bytes(result: QueryResult) -> int:
    return _points(result).size_bytes


def splice(old: QueryResult, start_ms: int, new: QueryResult, new_start_ms: int, meter: Meter) -> QueryResult:
    """The old points from `start_ms` until `new_start_ms`, then all the new ones, with the new notes."""
    size_bytes = points_bytes(old) + points_bytes(new)
    meter.reserve(size_bytes)
    with meter.holding(size_bytes):
        pool = HistogramPool()
        before, after = _piece(old, pool).between(start_ms, new_start_ms - 1), _piece(new, pool)
        labels = old.labels
        if not _are_equal(old.labels, new.labels):
            filled = np.flatnonzero(before.starts < before.ends)
            labels, rows = _united(old.labels.take(filled), new.labels)
            before = Piece(rows[: len(filled)], before.starts[filled], before.ends[filled], *before[3:])
            after = after._replace(targets=rows[len(filled) :])
        meter.checkpoint()
        offsets, ts_ms, cells, _ = assemble([before, after], labels.size)[0]
        points = SampleBlock(np.arange(labels.size), offsets, ts_ms, cells.view(np.float64), pool.table())
        if points.histograms is not None:
            points = points.trimmed()
    return QueryResult(new.kind, labels, *points[1:], "", new.warnings, new.infos)


def _piece(result: QueryResult, pool: HistogramPool) -> Piece:
    cells = np.ascontiguousarray(pool.adopt(result.values, result.histograms)).view(np.int64)
    rows = Assembled(result.offsets, np.ascontiguousarray(result.ts_ms), cells, None)
    return rows.piece(0, len(result), np.arange(len(result)))


def _united(kept: LabelTable, labels: LabelTable) -> tuple[LabelTable, Rows]:
    """The distinct sets in order, and the place among them of each set of the two tables."""
    both = LabelTable.concatenate([kept, labels])
    series = labelsets.group(both, both.names)
    distinct = both.take(series.firsts)
    order = labelsets.sorted_order(distinct)
    return distinct.take(order), order.argsort()[series.ids]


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
