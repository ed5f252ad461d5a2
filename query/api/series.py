"""The label sets of the series that match."""

from collections.abc import Sequence

import numpy as np

from promlake.common.errors import BadInputError
from promlake.query.engine.encoding import label_set_chunks
from promlake.query.guard.read import Attempt, Kind, SelectorRange, SeriesCount
from promlake.query.guard.refusals import check_listing, check_reply, over_cap

from .envelope import Envelope
from .lookups import SELECTED_SERIES_BYTES, Lookup

# Counting goes on this far past a cap, so that a refusal can usually give the true number.
_COUNTED_PAST_CAP = 10


class SeriesLookup(Lookup):
    def __init__(self, matches: Sequence[str], start_ms: int, end_ms: int, limit: int = 0) -> None:
        if not matches:
            raise BadInputError("no match[] parameter provided")
        super().__init__(Kind.SERIES, matches, start_ms, end_ms, limit)

    def is_catch_all(self, selected: SelectorRange) -> bool:
        # Listing series costs so much more than listing labels that any mere pattern counts.
        return not selected.names_a_value

    def count(self, attempt: Attempt) -> SeriesCount:
        settings, limit = attempt.settings, self._limit
        if 0 < limit <= settings.max_reply_series:
            return SeriesCount(*(min(count, limit) for count in self._count_up_to(attempt, limit)))
        cap = settings.max_reply_series if limit else settings.max_lookup_series
        counted = self._count_up_to(attempt, cap * _COUNTED_PAST_CAP)
        if not limit and counted.series > cap:
            more_than = "more than " * (counted.series > cap * _COUNTED_PAST_CAP)
            raise over_cap(
                f"would return {more_than}{min(counted.series, cap * _COUNTED_PAST_CAP):,} series",
                "max_lookup_series",
                f"{cap:,}",
                "Name a metric, add a label filter, give `start` and `end`, pass a `limit`",
            )
        check_reply(min(counted.series, limit or counted.series), 0, settings)
        return counted

    def answer(self, attempt: Attempt) -> Envelope:
        attempt.meter.reserve(attempt.series * SELECTED_SERIES_BYTES)
        # One more than the limit shows whether there are more.
        limit = self._limit + 1 if self._limit else None
        selection = attempt.reader.select(self._selectors, self._start_ms, self._end_ms, limit=limit)
        labels, warnings = selection.labels, self._warnings(attempt, len(selection))
        attempt.meter.add_series(len(labels))
        if 0 < self._limit < len(labels):
            labels = labels.take(np.arange(self._limit))
        check_listing(labels, attempt.settings.max_reply_size)
        return Envelope(lambda: label_set_chunks(labels), warnings)
