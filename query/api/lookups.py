"""What the reads that take `match[]` share. The index alone answers them."""

from collections.abc import Sequence

from promlake.common.errors import BadInputError
from promlake.common.work import BoundedWork
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange, SeriesCount
from promlake.query.promql.parser import parse_selector

SELECTED_SERIES_BYTES = 50
_MATCHING_CPU_SECONDS = 5
_TRUNCATED = "results truncated due to limit"


def parse_matches(matches: Sequence[str]) -> list[Selector]:
    selectors: list[Selector] = []
    for text in matches:
        try:
            selector = parse_selector(text)
        except BadInputError as error:
            raise BadInputError(f'invalid parameter "match[]": {error}') from None
        if all(matcher.matches_empty for matcher in selector):
            raise BadInputError(
                'invalid parameter "match[]": match[] must contain at least one non-empty matcher'
            )
        selectors.append(selector)
    return selectors


def matching_work() -> BoundedWork:
    """For `match[]` on a route whose work is not a read."""
    return BoundedWork(
        _MATCHING_CPU_SECONDS,
        f"match[] takes more than {_MATCHING_CPU_SECONDS} s of CPU. Use fewer or simpler patterns.",
    )


def _starts_with_wildcard(matcher: Matcher) -> bool:
    return matcher.op is MatchOp.REGEX and matcher.value.startswith((".*", ".+"))


class Lookup(Read):
    """The time range includes both ends. Limit 0 means none. `label` is the one whose values are wanted."""

    def __init__(
        self, kind: Kind, matches: Sequence[str], start_ms: int, end_ms: int, limit: int, label: str = ""
    ) -> None:
        text = " ".join(filter(None, [label, *matches]))
        super().__init__(kind, text, key=(label, tuple(matches), start_ms, end_ms, limit))
        self._label, self._matches, self._limit = label, matches, limit
        self._start_ms, self._end_ms = start_ms, end_ms
        self._selectors: list[Selector] = []

    def parse(self) -> Sequence[SelectorRange]:
        self._selectors = parse_matches(self._matches)
        return [SelectorRange(selector, self._start_ms, self._end_ms) for selector in self._selectors]

    def is_catch_all(self, selected: SelectorRange) -> bool:
        # Patterns such as ".*_bucket" count too, except where an editor searches for a metric's name.
        if selected.names_a_value:
            return False
        if self._label != METRIC_NAME:
            particular = [matcher for matcher in selected.selector if not _starts_with_wildcard(matcher)]
            selected = selected._replace(selector=particular)
        return selected.is_catch_all

    def count(self, attempt: Attempt) -> SeriesCount:
        cap = attempt.settings.max_query_series
        if self._selectors:
            return self._count_up_to(attempt, cap)
        # Each series once for each day. Priced but never over the cap, since there is no selector to narrow.
        return SeriesCount(min(attempt.reader.count_index_rows(self._start_ms, self._end_ms), cap))

    def _count_up_to(self, attempt: Attempt, most: int) -> SeriesCount:
        series = attempt.reader.count_series(self._selectors, self._start_ms, self._end_ms, stop_after=most)
        return SeriesCount(series, series if any(map(self.is_catch_all, self.ranges)) else 0)

    def _warnings(self, attempt: Attempt, found: int) -> list[str]:
        return [*attempt.reader.warnings, *[_TRUNCATED] * (0 < self._limit < found)]
