"""Hourly rollups for any hours: the stored ones where they are valid, and elsewhere made from the samples."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import HOUR_MS
from promlake.model.rollups import FLOAT_COLUMNS, INTEGER_COLUMNS, cuts_of
from promlake.storage.read import stored_rollups
from promlake.storage.read.selection import SAMPLES, Selection

from .blocks import Rows
from .selecting import Span, hours_of, runs_of
from .steps import Counters, Ends

_NEEDED_FOR_STEPS = ("span_ms", "sum", "reset_sum", "first_value", "last_value")


class RollupRows:
    """Of a selection within a day. With `counters`, they also have the columns `increase` and `seconds`."""

    def __init__(
        self, selection: Selection, span_ms: Span, columns: Collection[str], counters: Counters | None
    ) -> None:
        self._selection, self._counters = selection, counters
        needed = {"count", *columns, *(_NEEDED_FOR_STEPS if counters is not None else ())}
        self.names = tuple(name for name in (*INTEGER_COLUMNS, *FLOAT_COLUMNS) if name in needed)
        self.hours = range(span_ms[0] // HOUR_MS, span_ms[1] // HOUR_MS + 1)
        valid = set(selection.rollup_hours(HOUR_MS, *span_ms).tolist())
        stored, summarised = [], []
        for first_ms, last_ms in hours_of(span_ms):
            if first_ms // HOUR_MS in valid and last_ms - first_ms == HOUR_MS - 1:
                stored.append(first_ms // HOUR_MS)
            else:
                summarised.append(stored_rollups.Span(SAMPLES, first_ms, last_ms))
                if first_ms // HOUR_MS in valid:
                    selection.require_samples(
                        first_ms, last_ms, remedy=lambda: "Start and end on whole hours"
                    )
        spans = [*summarised, *(stored_rollups.Span(HOUR_MS, *run_ms) for run_ms in runs_of(stored))]
        self._spans = sorted(spans, key=lambda span: span.start_ms)

    def read(self, first: int, end: int, numbers: NDArray[np.int64]) -> Rows:
        """Of a range of the series, which have these numbers among the counters."""
        cuts_ms = cuts_of(HOUR_MS, self.hours)
        found, _ = self._selection.read_rollups(np.arange(first, end), self._spans, cuts_ms, self.names)
        rows = Rows(found.offsets, {"ts": found.ts_ms, **found.columns}).where(found.columns["count"] > 0)
        if self._counters is not None:
            columns = rows.columns
            firsts = Ends(columns["ts"] - columns["span_ms"], columns["first_value"])
            lasts = Ends(columns["ts"], columns["last_value"])
            steps = self._counters.follow(numbers, rows.offsets, firsts, lasts)
            with np.errstate(all="ignore"):
                rise = lasts.values - firsts.values + columns["reset_sum"] + steps.rise
            columns["increase"] = np.where(np.isnan(columns["sum"]), np.nan, rise)  # A NaN may hide a reset.
            columns["seconds"] = (columns["span_ms"] + steps.gap_ms) / 1000
        return rows
