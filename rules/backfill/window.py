"""On the server: one recording rule's results over some past intervals, less what is already stored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of
from promlake.common.errors import ExecutionError, OverLimitError
from promlake.model.batch import Points, WriteBatch
from promlake.model.keys import group_fingerprints
from promlake.model.labels import METRIC_NAME, LabelRows
from promlake.model.matchers import Matcher, MatchOp
from promlake.model.strong_fingerprint import with_twins_joined
from promlake.model.tables import STALE_BITS, Table
from promlake.query.api.completeness import require_complete
from promlake.query.api.expressions import ExpressionRead
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Grid, QueryResult
from promlake.query.engine.provisional import Layer, with_layers
from promlake.query.guard.read import Attempt, Kind, SelectorRange
from promlake.query.guard.refusals import check_listing
from promlake.query.meter import Cost
from promlake.rules.output import SAME_LABELS, SeriesSet, check_limit, recorded_series
from promlake.storage.read.selection import Selection

# Series times intervals. The write outlives the read, and so the guard's account of its memory.
MAX_WINDOW_CELLS = 2_000_000
_BYTES_PER_CELL = 64


class Window(NamedTuple):
    """`times_ms` are those of the samples. `previous` is `Filling.last` of the window just before."""

    record: str
    query: str
    labels: Mapping[str, str]
    limit: int
    times_ms: range
    previous: NDArray[np.uint64]


class Filling(NamedTuple):
    """What to write. `last` has half the fingerprint of each series that the last interval gave."""

    batch: WriteBatch
    samples: int
    markers: int
    already_stored: int
    last: NDArray[np.uint64]


class WindowRead(ExpressionRead):
    """The guard prices and queues it like a user's query, so that it holds up no alert."""

    filling: Filling

    def __init__(self, reads: Reads, window: Window) -> None:
        times_ms = window.times_ms
        grid = Grid.range(times_ms[0], times_ms[-1], times_ms.step)
        grid = Grid.instant(times_ms[0]) if len(times_ms) == 1 else grid
        super().__init__(Kind.QUERY_RANGE, reads.engine, window.query, grid, None, None)
        self.key = None
        self._window, self._provisional = window, reads.provisional
        labels = {**window.labels, METRIC_NAME: window.record}
        self._own = SelectorRange(
            [Matcher(name, MatchOp.EQUAL, value) for name, value in labels.items()],
            times_ms[0] - times_ms.step,
            times_ms[-1] + times_ms.step,
        )
        self._layers: list[Layer] = []

    def parse(self) -> Sequence[SelectorRange]:
        ranges = super().parse()
        # A provisional result counts as stored, since the running rule will store a better one.
        self._layers = self._provisional.layers_for([*ranges, self._own])
        return ranges

    def estimate(self, attempt: Attempt) -> Cost:
        reader = with_layers(attempt.reader, self._layers)
        attempt.prepared = self._engine.prepare(reader, self._expr, self._grid, attempt.meter)
        return attempt.prepared.estimate

    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        result, (selector, *span_ms) = attempt.prepared.run(), self._own
        check_listing(result.labels, attempt.settings.max_reply_size)
        stored = with_layers(attempt.reader, self._layers).select([selector], *span_ms)
        steps = len(self._window.times_ms)
        cells = max(len(result), len(stored)) * steps
        if cells > MAX_WINDOW_CELLS and steps > 1:
            raise OverLimitError(f"a backfill takes {MAX_WINDOW_CELLS:,} values at once; shorten the range")
        with attempt.meter.holding((cells + stored.estimate_samples(*span_ms)) * _BYTES_PER_CELL):
            self.filling = _filling_of(self._window, result, stored)
        require_complete(attempt.reader)
        return [b""]


def _filling_of(window: Window, result: QueryResult, stored: Selection) -> Filling:
    """Its tables have a row for each series, computed or stored, and a column for each interval."""
    times_ms = window.times_ms
    computed = recorded_series(window.record, window.labels, result.labels)
    fingerprints = np.concatenate([computed.fingerprints, stored.fingerprints])
    labels = LabelRows.concatenate([computed.labels, stored.labels.to_rows()])
    rows, firsts = group_fingerprints(with_twins_joined(fingerprints, labels.take))
    series = SeriesSet(labels.take(firsts), fingerprints[firsts])

    # Each cell's position among the result's points.
    points = np.full((len(series), len(times_ms)), -1, np.int64)
    point_rows = np.repeat(rows[: len(computed)], np.diff(result.offsets))
    points[point_rows, (result.ts_ms - times_ms.start) // times_ms.step] = np.arange(result.point_count)
    has_value = points >= 0
    check_limit(window.limit, int(has_value.sum(axis=0).max()))
    if has_value.sum() < result.point_count:
        raise ExecutionError(SAME_LABELS)

    had_value = np.column_stack([np.isin(series.fingerprints[:, 0], window.previous), has_value[:, :-1]])
    is_covered, is_near_marker = _coverage(stored, rows[len(computed) :], len(series), times_ms)
    is_new = has_value & ~is_covered
    is_end = had_value & ~has_value & ~is_covered & ~is_near_marker
    batch = series.batch(_points_of(result, np.where(is_new, points, -1), is_end, times_ms))
    samples, last = int(is_new.sum()), series.fingerprints[has_value[:, -1], 0]
    return Filling(batch, samples, int(is_end.sum()), result.point_count - samples, last)


def _coverage(
    stored: Selection, rows: NDArray[np.int64], row_count: int, times_ms: range
) -> NDArray[np.bool_]:
    """Two tables: the cells that the rule has filled before, and those near a stale marker.

    Near is less than an interval away, since Prometheus ran the rule at other moments than promlake would.
    """
    near = np.zeros((2, row_count, len(times_ms) + 2), np.bool_)
    place = (0, len(stored), times_ms[0] - times_ms.step, times_ms[-1] + times_ms.step)

    def mark(offsets: NDArray[np.int64], ts_ms: NDArray[np.int64], is_marker: NDArray[np.bool_]) -> None:
        before, rest_ms = np.divmod(ts_ms - place[2], times_ms.step)
        table, owners = (is_marker & (rest_ms > 0)).astype(np.int8), np.repeat(rows, np.diff(offsets))
        near[table, owners, before] = near[table, owners, before + (rest_ms > 0)] = True

    floats = stored.read(*place)
    mark(floats.offsets, floats.ts_ms, floats.values.view(np.uint64) == STALE_BITS)
    if stored.has_rows(Table.HISTOGRAMS):
        histograms = stored.read_rows(Table.HISTOGRAMS, *place)
        mark(histograms.offsets, histograms.ts_ms, np.zeros(len(histograms.ts_ms), np.bool_))
    return near[:, :, 1:-1]


def _points_of(
    result: QueryResult, points: NDArray[np.int64], is_end: NDArray[np.bool_], times_ms: range
) -> dict[Table, Points]:
    rows, steps = np.nonzero((points >= 0) | is_end)
    rows, ts_ms, chosen = rows.astype(np.int32), times_ms.start + steps * times_ms.step, points[rows, steps]
    # A marker's position is -1, where these two have one more entry.
    values = np.append(result.values.view(np.uint64), np.uint64(STALE_BITS))[chosen].view(np.float64)
    is_float = ~np.append(result.is_histogram, False)[chosen]
    tables = {Table.SAMPLES: Points(rows[is_float], ts_ms[is_float], values[is_float])}
    if not is_float.all():
        payload_rows = (np.cumsum(result.is_histogram) - 1)[chosen[~is_float]]
        payload = result.histogram_payload().take(arrow_of(payload_rows))
        tables[Table.HISTOGRAMS] = Points(rows[~is_float], ts_ms[~is_float], payload)
    return tables
