"""The functions that rollups can answer, and how."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.model.rollups import FLOAT_COLUMNS, Rollups
from promlake.model.rows import Samples

from .cells import Cells
from .kernels import rollups as kernels
from .timing import INSTANT_SELECTOR

_TAIL_TIMES = ("count", "span_ms", "last_gap_ms", "shortest_gap_ms")
_TAIL = (*_TAIL_TIMES, "previous_value", "last_value")
_CHANGE = ("count", "span_ms", "first_value", "last_value")


class RollupFunction(NamedTuple):
    """It has either `samples`, for which the usual function gives the same answer, or `cells` of its own.

    Only one with `tail_columns` minds where a window starts. They are read if any starts within a run.
    """

    columns: tuple[str, ...]
    tail_columns: tuple[str, ...] = ()
    samples: Callable[[Rollups], Samples] | None = None
    cells: Callable[[Rollups, NDArray[np.int64], int], Cells] | None = None


def find_unproved(rollups: Rollups, starts_ms: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The cells, by series and step, for which the samples might give another answer."""
    offsets, ts_ms, columns = rollups
    unproved = np.zeros((len(offsets) - 1, len(starts_ms)), np.bool_)
    if "shortest_gap_ms" in columns:
        counts, spans_ms, last_gaps_ms, shortest_ms = _take(rollups, *_TAIL_TIMES)
        kernels.mark_long_tails(
            offsets, ts_ms, counts, spans_ms, last_gaps_ms, shortest_ms, starts_ms, unproved
        )
    if "sum_error" in columns:
        unproved[offsets.searchsorted(np.flatnonzero(np.isnan(columns["sum_error"])), "right") - 1] = True
    return unproved


def _take(rollups: Rollups, *names: str) -> list[NDArray[Any]]:
    """A column that was not read is empty."""
    return [
        rollups.columns.get(name, np.empty(0, np.float64 if name in FLOAT_COLUMNS else np.int64))
        for name in names
    ]


def _last(rollups: Rollups) -> Samples:
    return Samples(rollups.offsets, rollups.ts_ms, rollups.columns["last_value"])


def _last_two(rollups: Rollups, *before: tuple[NDArray[np.int64], Cells]) -> Samples:
    """Of each run. Any others go before them."""
    offsets, ts_ms, columns = rollups
    each = [
        *before,
        (ts_ms - columns["last_gap_ms"], columns["previous_value"]),
        (ts_ms, columns["last_value"]),
    ]
    times_ms, values = (np.stack(arrays, axis=1).ravel() for arrays in zip(*each, strict=True))
    return Samples(offsets * len(each), times_ms, values)


def _extremes(name: str, rollups: Rollups) -> Samples:
    """With tails, an extreme is placed at the start of its run, where only windows with all of it see it."""
    offsets, ts_ms, columns = rollups
    if "span_ms" in columns:
        return _last_two(rollups, (ts_ms - columns["span_ms"], columns[name]))
    return Samples(offsets, ts_ms, columns[name])


def _add_up(function: int, rollups: Rollups, ends_ms: NDArray[np.int64], length_ms: int) -> Cells:
    offsets, ts_ms, _ = rollups
    counts, sums, errors, spans_ms = _take(rollups, *_SUMS, "span_ms")
    gaps_ms, previous, last = _take(rollups, *_LAST_TWO.columns)
    out, suffixes = np.empty((len(offsets) - 1, len(ends_ms))), np.empty((np.diff(offsets).max(), 3))
    runs = offsets, ts_ms, counts, sums, errors, spans_ms, gaps_ms, previous, last
    kernels.add_up(function, *runs, ends_ms, length_ms, suffixes, out)
    return out


def _extrapolate(per_second: bool, rollups: Rollups, ends_ms: NDArray[np.int64], length_ms: int) -> Cells:
    offsets, ts_ms, _ = rollups
    counts, spans_ms, first, last = _take(rollups, *_CHANGE)
    reset_sums, gaps_ms, previous = _take(rollups, "reset_sum", "last_gap_ms", "previous_value")
    out, lists = np.empty((len(offsets) - 1, len(ends_ms))), np.empty((4, np.diff(offsets).max()), np.int64)
    divisor = length_ms / 1000 if per_second else 1.0
    runs = offsets, ts_ms, counts, spans_ms, first, last, reset_sums, gaps_ms, previous
    kernels.extrapolate(*runs, ends_ms, length_ms, divisor, lists, out)
    return out


_LAST = RollupFunction(("last_value",), samples=_last)
_LAST_TWO = RollupFunction(("last_gap_ms", "previous_value", "last_value"), samples=_last_two)
_SUMS = ("count", "sum", "sum_error")

ROLLUP_FUNCTIONS = {
    INSTANT_SELECTOR: _LAST,
    "last_over_time": _LAST,
    "ts_of_last_over_time": _LAST,
    "present_over_time": _LAST,
    "absent_over_time": _LAST,
    "irate": _LAST_TWO,
    "idelta": _LAST_TWO,
    "min_over_time": RollupFunction(("min",), _TAIL, samples=functools.partial(_extremes, "min")),
    "max_over_time": RollupFunction(("max",), _TAIL, samples=functools.partial(_extremes, "max")),
    "count_over_time": RollupFunction(
        ("count",), _TAIL_TIMES, cells=functools.partial(_add_up, kernels.COUNT)
    ),
    "sum_over_time": RollupFunction(_SUMS, _TAIL, cells=functools.partial(_add_up, kernels.SUM)),
    "avg_over_time": RollupFunction(_SUMS, _TAIL, cells=functools.partial(_add_up, kernels.MEAN)),
    "rate": RollupFunction((*_CHANGE, "reset_sum"), _TAIL, cells=functools.partial(_extrapolate, True)),
    "increase": RollupFunction((*_CHANGE, "reset_sum"), _TAIL, cells=functools.partial(_extrapolate, False)),
    "delta": RollupFunction(_CHANGE, _TAIL, cells=functools.partial(_extrapolate, False)),
}
