"""Chooses, for each hour that a selector reads, between hourly rollups, 5-minute rollups and the samples.

Rollups can answer an hour if every window that ends in it ends where their runs do. A window may start a
little before that, as those of Grafana's `$__rate_interval` do: its tail is then a run's last samples.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import consecutive_ranges
from promlake.common.lazy import lazy
from promlake.common.units import HOUR_MS, MINUTE_MS, format_duration
from promlake.model.rollups import FIVE_MINUTES_MS, WIDTHS_MS, Rollups
from promlake.model.tables import Table
from promlake.storage.read.selection import SAMPLES, Selection
from promlake.storage.read.stored_rollups import Span
from promlake.storage.rollups.reading import RollupPiece, join

from .rollup_functions import ROLLUP_FUNCTIONS
from .timing import INSTANT_SELECTOR, SelectorRange

Hours = NDArray[np.int64]

# Over less, a few hours' samples are read as quickly.
_SHORTEST_RANGE_MS = 2 * HOUR_MS
# A tail may hold two samples. The rest is for jitter in the gaps that are measured.
_TAIL_GAPS = 2.04
_USUAL_GAP_MS = MINUTE_MS
_SERIES_PROBED, _SPANS_PRICED = 8, 8
# 5-minute rollups are asked for by a range this long, if so many of its last hours need them.
_DEMANDING_RANGE_MS, _HOURS_EXAMINED, _DEMANDING_HOURS = 12 * HOUR_MS, 48, 6


class Resolution(NamedTuple):
    """`spans` rise, and cover the windows. There are none if only samples are read, in the usual way.

    `rows` is about how many will be read at each width, and `samples` counts each of them as one.
    """

    spans: Sequence[Span]
    rows: Mapping[int, int]
    samples: int
    has_tails: bool = False


def choose_resolution(selection: Selection, wanted: SelectorRange) -> Resolution:
    """Raises if neither the rollups can answer, nor the samples, which have expired."""
    expired = selection.expired_hours(wanted.start_ms, wanted.end_ms)
    if not len(expired) and not _may_gain(wanted):
        samples = selection.estimate_samples(wanted.start_ms, wanted.end_ms)
        return Resolution((), {SAMPLES: samples}, samples)
    spans: list[Span] = []
    has_tails, rows = False, dict.fromkeys((SAMPLES, *WIDTHS_MS), 0)
    if len(selection) and wanted.function in ROLLUP_FUNCTIONS and not selection.has_rows(Table.HISTOGRAMS):
        choice = _Choice(selection, wanted, expired)
        spans, has_tails = choice.spans(), choice.has_tails
        for span in spans:
            rows[span.width_ms] += choice.stored_rows(span)
        if choice.wants_five_minutes():  # Before the guard's verdict: it may refuse a query that lacks them.
            selection.want_five_minute_rollups(wanted.start_ms)
    of_samples = [span for span in spans or [Span(SAMPLES, *wanted[1:3])] if span.width_ms == SAMPLES]
    for _, start_ms, end_ms in reversed(of_samples) if len(expired) else ():
        selection.require_samples(start_ms, end_ms, None, functools.partial(remedy_for, wanted))
    rows[SAMPLES] = _estimate_samples(selection, of_samples)
    return Resolution(spans, rows, sum(rows.values()), has_tails)


def remedy_for(wanted: SelectorRange) -> str:
    """How to change a query so that hourly rollups answer it."""
    step, window = (format_duration(max(round(ms / HOUR_MS), 1) * HOUR_MS) for ms in wanted[3:5])
    remedy = f"a step of {step}, with times and offsets on whole hours in UTC"
    if wanted.function != INSTANT_SELECTOR:
        remedy = f"a window of {window} and {remedy}"
    if wanted.function in ROLLUP_FUNCTIONS:
        return f"They cannot be split, and hold only floats. Use {remedy}"
    asked = "list samples" if wanted.function is None else f"answer {wanted.function}()"
    return f"They cannot {asked}. Use a function such as avg_over_time, max_over_time or rate, {remedy}"


def _may_gain(wanted: SelectorRange) -> bool:
    _, start_ms, end_ms, step_ms, length_ms, _ = wanted
    every_hour_is_cut = step_ms % FIVE_MINUTES_MS and step_ms + length_ms < _SHORTEST_RANGE_MS
    return end_ms - start_ms >= _SHORTEST_RANGE_MS and not every_hour_is_cut


def _estimate_samples(selection: Selection, spans: Sequence[Span]) -> int:
    if len(spans) <= _SPANS_PRICED:
        return sum(selection.estimate_samples(*span[1:]) for span in spans)
    priced = spans[:: -(-len(spans) // _SPANS_PRICED)]
    whole, part = (sum(selection.lives.series_hours(*span[1:]) for span in each) for each in (spans, priced))
    return _estimate_samples(selection, priced) * whole // max(part, 1)


class _Choice:
    def __init__(self, selection: Selection, wanted: SelectorRange, expired: Hours) -> None:
        self._selection, self._wanted, self._expired = selection, wanted, expired
        _, start_ms, end_ms, step_ms, length_ms, function = wanted
        self._step_ms = step_ms or HOUR_MS
        self._first_end_ms = start_ms + length_ms - 1
        self._steps = (end_ms - self._first_end_ms) // self._step_ms + 1
        self._stored = {
            width_ms: selection.rollup_hours(width_ms, start_ms, end_ms) for width_ms in WIDTHS_MS
        }
        self._minds_starts = bool(ROLLUP_FUNCTIONS[function or ""].tail_columns)
        self.has_tails = False

    def spans(self) -> list[Span]:
        """Empty, unless the rollups take over most of the work."""
        hourly, fine = (hours[self._answers(hours, width_ms)] for width_ms, hours in self._stored.items())
        # A day's rollups are read whole, so one width is enough for it.
        fine = fine[np.isin(fine // 24, np.setdiff1d(fine, hourly) // 24)]
        hourly = np.setdiff1d(hourly, fine)
        stored = sorted(
            [*_spans_of(hourly, HOUR_MS), *_spans_of(fine, FIVE_MINUTES_MS)], key=lambda span: span[1]
        )
        spans, done_ms = [], self._wanted.start_ms - 1
        for span in stored:
            spans += [
                *self._within_windows(Span(SAMPLES, done_ms + 1, span.start_ms - 1)),
                *self._within_windows(span),
            ]
            done_ms = span.end_ms
        spans += self._within_windows(Span(SAMPLES, done_ms + 1, self._wanted.end_ms))
        if all(span.width_ms == SAMPLES for span in spans):
            return []
        saved = sum(
            self._selection.lives.series_hours(start_ms, end_ms) * (-1 if width_ms == SAMPLES else 1)
            for width_ms, start_ms, end_ms in spans
        )
        self.has_tails = self._minds_starts and any(
            (self._longest_tails_ms(hours, width_ms, self._wanted.start_ms - 1) > 0).any()
            for hours, width_ms in ((hourly, HOUR_MS), (fine, FIVE_MINUTES_MS))
        )
        return spans if saved >= 0 or len(self._expired) else []

    def stored_rows(self, span: Span) -> int:
        if span.width_ms == SAMPLES:
            return 0
        # A sample exactly on the hour has a row of its own.
        extra_rows = _median(np.diff(self._probe.offsets), 1) - 1
        return self._selection.lives.series_hours(*span[1:]) * (HOUR_MS // span.width_ms + extra_rows)

    def wants_five_minutes(self) -> bool:
        _, start_ms, end_ms, *_ = self._wanted
        if end_ms - start_ms < _DEMANDING_RANGE_MS:
            return False
        hours = np.arange(max(start_ms // HOUR_MS, end_ms // HOUR_MS - _HOURS_EXAMINED), end_ms // HOUR_MS)
        gains = self._answers(hours, FIVE_MINUTES_MS) & ~self._answers(hours, HOUR_MS)
        return int(np.count_nonzero(gains)) >= _DEMANDING_HOURS

    def _answers(self, hours: Hours, width_ms: int) -> NDArray[np.bool_]:
        answers = self._longest_tails_ms(hours, width_ms, self._first_end_ms) == 0
        if self._minds_starts:
            tails_ms = self._longest_tails_ms(hours, width_ms, self._wanted.start_ms - 1)
            if tails_ms[answers].any():
                answers &= tails_ms <= _TAIL_GAPS * _median(self._probe.columns["last_gap_ms"], _USUAL_GAP_MS)
        return answers

    def _longest_tails_ms(self, hours: Hours, width_ms: int, first_edge_ms: int) -> NDArray[np.int64]:
        """For each hour, at most how far before the end of a run the edges in it lie. There is one a step."""
        low, high = (
            np.clip(-((first_edge_ms - bound * HOUR_MS) // self._step_ms), 0, self._steps)
            for bound in (hours, hours + 1)
        )
        tails_ms = -(first_edge_ms + low * self._step_ms) % width_ms
        if self._step_ms % width_ms:
            tails_ms[high - low > 1] = width_ms
        return np.where(high > low, tails_ms, 0)

    def _within_windows(self, span: Span) -> list[Span]:
        """From the first window that touches it to the last. Empty if none does."""
        width_ms, start_ms, end_ms = span
        first = max(-((self._first_end_ms - start_ms) // self._step_ms), 0)
        last = min((end_ms - self._wanted.start_ms) // self._step_ms, self._steps - 1)
        start_ms = max(start_ms, self._wanted.start_ms + first * self._step_ms)
        end_ms = min(end_ms, self._first_end_ms + last * self._step_ms)
        return [Span(width_ms, start_ms, end_ms)] if first <= last and start_ms <= end_ms else []

    @lazy
    def _probe(self) -> Rollups:
        """A few series, in the middle one of the hours of rollups that may have any."""
        lives, hours, names = self._selection.lives, self._stored[HOUR_MS], ("last_gap_ms",)
        hours = hours[(lives.first_hours.min() <= hours) & (hours <= lives.last_hours.max())]
        for hour in hours[len(hours) // 2 :][:1].tolist():
            span = Span(HOUR_MS, hour * HOUR_MS, (hour + 1) * HOUR_MS - 1)
            if len(rows := lives.rows_between(*span[1:])):
                rows = np.ascontiguousarray(rows[:: -(-len(rows) // _SERIES_PROBED)])
                pieces = self._selection.rollup_pieces(rows, span, names)
                return join([piece for piece in pieces if isinstance(piece, RollupPiece)], len(rows), names)
        return join([], 0, names)


def _median(numbers: NDArray[np.int64], otherwise: int) -> int:
    """Of those above zero."""
    numbers = np.sort(numbers[numbers > 0])
    return int(numbers[len(numbers) // 2]) if len(numbers) else otherwise


def _spans_of(hours: Hours, width_ms: int) -> list[Span]:
    return [Span(width_ms, first * HOUR_MS, end * HOUR_MS - 1) for first, end in consecutive_ranges(hours)]
