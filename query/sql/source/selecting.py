"""Which series a scan reads: a day at a time, and a day with very many in several parts."""

import itertools
from collections.abc import Iterator, Sequence

import re2

from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.sql.scan_request import ALL_HOURS, Test
from promlake.storage.read.reader import Reader

# The first and the last millisecond.
Span = tuple[int, int]


def matcher_of(name: str, test: Test, values: Sequence[str]) -> Matcher:
    if test == Test.LIKE:
        parts = ({"%": ".*", "_": "."}.get(letter) or re2.escape(letter) for letter in values[0])
        return Matcher(name, MatchOp.REGEX, "".join(parts))
    if test == Test.ONE_OF and len(values) == 1:
        return Matcher(name, MatchOp.EQUAL, values[0])
    operator = MatchOp.REGEX if test == Test.ONE_OF else MatchOp.NOT_REGEX
    return Matcher(name, operator, "|".join(map(re2.escape, values)))


def hours_of(span_ms: Span) -> list[Span]:
    start_ms, end_ms = span_ms
    return [
        (max(hour * HOUR_MS, start_ms), min((hour + 1) * HOUR_MS - 1, end_ms))
        for hour in range(start_ms // HOUR_MS, end_ms // HOUR_MS + 1)
    ]


def runs_of(hours: Sequence[int]) -> Iterator[Span]:
    """The spans of consecutive ones among rising hours."""
    for _, pairs in itertools.groupby(enumerate(hours), lambda pair: pair[1] - pair[0]):
        run = [hour for _, hour in pairs]
        yield run[0] * HOUR_MS, (run[-1] + 1) * HOUR_MS - 1


def spans_to_read(reader: Reader, selector: Selector, span_ms: Span, hours: Sequence[int]) -> list[Span]:
    """Each lies within a day. Afterwards the reader has its warnings, also of days with no series."""
    start_ms, end_ms = span_ms
    if start_ms > end_ms:
        return []
    spans_ms = [
        (max(day * DAY_MS + first_ms, start_ms), min(day * DAY_MS + last_ms, end_ms))
        for day in sorted({start_ms // DAY_MS, *reader.days(start_ms, end_ms), end_ms // DAY_MS})
        for first_ms, last_ms in runs_of(hours)
    ]
    spans_ms = [(first_ms, last_ms) for first_ms, last_ms in spans_ms if first_ms <= last_ms]
    for touched_ms in [span_ms] if len(hours) == len(ALL_HOURS) else spans_ms:
        reader.count_series([selector], *touched_ms, stop_after=0)
    return spans_ms


def parts_of(reader: Reader, selector: Selector, span_ms: Span, most_series: int) -> Iterator[list[Selector]]:
    """Selectors that share the series out by metric. Only a single metric may pass `most_series`."""

    def count(selectors: list[Selector]) -> int:
        return reader.count_series(selectors, *span_ms, stop_after=most_series)

    def halves(selectors: list[Selector]) -> Iterator[list[Selector]]:
        if len(selectors) == 1 or count(selectors) <= most_series:
            yield selectors
        else:
            yield from halves(selectors[: len(selectors) // 2])
            yield from halves(selectors[len(selectors) // 2 :])

    is_one_metric = any(each.name == METRIC_NAME and each.op is MatchOp.EQUAL for each in selector)
    if is_one_metric or count([selector]) <= most_series:
        yield [selector]
    else:
        metrics = ["", *reader.label_values(METRIC_NAME, [selector], *span_ms).to_pylist()]
        yield from halves([[Matcher(METRIC_NAME, MatchOp.EQUAL, metric), *selector] for metric in metrics])
