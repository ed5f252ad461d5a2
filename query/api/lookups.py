"""Reads that the index answers alone: series, label names and values, metadata and cardinality."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.arrays import ranges_within, string_buffers
from promlake.common.errors import BadInputError
from promlake.common.units import KIB, MINUTE_MS
from promlake.common.work import BoundedWork
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.engine.encoding import label_set_chunks
from promlake.query.guard.read import Answer, Kind, Plan, Read, Scan, Survey
from promlake.query.guard.refusals import check_listing, check_reply, check_reply_bytes, over_cap
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Cost, Meter
from promlake.query.promql.parser import parse_selector

from .envelope import TRUNCATED, enveloped, small_answer

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader

_SELECTED_SERIES_BYTES = 50
# Counting goes on this far past a cap, so that a refusal can usually give the true number.
_COUNTED_PAST_CAP = 10
_MATCHING_CPU_SECONDS = 5
_CHUNK_BYTES = 128 * KIB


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


class _Lookup(Read):
    def __init__(
        self, kind: Kind, matches: Sequence[str], start_ms: int, end_ms: int, limit: int, subject: str = ""
    ) -> None:
        super().__init__(
            kind,
            " ".join(filter(None, [subject, *matches])),
            key=(subject, tuple(matches), start_ms, end_ms, limit),
            topic=(start_ms // MINUTE_MS, end_ms // MINUTE_MS, limit),
        )
        self._subject = subject
        self._matches = matches
        self._start_ms = start_ms
        self._end_ms = end_ms
        self._limit = limit
        self._selectors: list[Selector] = []

    def parse(self) -> Sequence[Scan]:
        self._selectors = parse_matches(self._matches)
        return [Scan(selector, self._start_ms, self._end_ms) for selector in self._selectors]

    def survey(self, reader: Reader, scans: Sequence[Scan], settings: GuardSettings) -> Survey:
        if scans:
            return self._count(reader, scans, settings.max_query_series)
        # Priced but never over the cap, since there is no selector to narrow.
        return Survey(min(reader.count_index_rows(self._start_ms, self._end_ms), settings.max_query_series))

    def _count(self, reader: Reader, scans: Sequence[Scan], stop_after: int) -> Survey:
        series = reader.count_series(self._selectors, self._start_ms, self._end_ms, stop_after=stop_after)
        return Survey(series, series if any(map(self.is_catch_all, scans)) else 0)

    def is_catch_all(self, scan: Scan) -> bool:
        # Patterns such as ".*_bucket" count too, except where an editor searches for a metric's name.
        if self._subject != METRIC_NAME:
            scan = scan._replace(selector=[m for m in scan.selector if not _starts_with_wildcard(m)])
        return scan.is_catch_all

    def _warnings(self, reader: Reader, found: int) -> list[str]:
        return [*reader.warnings, *[TRUNCATED] * (0 < self._limit < found)]


class SeriesLookup(_Lookup):
    def __init__(self, matches: Sequence[str], start_ms: int, end_ms: int, limit: int) -> None:
        if not matches:
            raise BadInputError("no match[] parameter provided")
        super().__init__(Kind.SERIES, matches, start_ms, end_ms, limit)

    def is_catch_all(self, scan: Scan) -> bool:
        # Listing series costs so much more than listing labels that any mere pattern counts.
        return not scan.names_a_value

    def survey(self, reader: Reader, scans: Sequence[Scan], settings: GuardSettings) -> Survey:
        if 0 < self._limit <= settings.max_reply_series:
            return Survey(*(min(count, self._limit) for count in self._count(reader, scans, self._limit)))
        cap = settings.max_reply_series if self._limit else settings.max_lookup_series
        survey = self._count(reader, scans, cap * _COUNTED_PAST_CAP)
        if not self._limit and survey.series > cap:
            more_than = "more than " * (survey.series > cap * _COUNTED_PAST_CAP)
            raise over_cap(
                f"would return {more_than}{min(survey.series, cap * _COUNTED_PAST_CAP):,} series",
                "max_lookup_series",
                f"{cap:,}",
                "Name a metric, add a label filter, give `start` and `end`, pass a `limit`",
            )
        check_reply(min(survey.series, self._limit or survey.series), 0, settings)
        return survey

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            meter.reserve(survey.series * _SELECTED_SERIES_BYTES)
            # One more than the limit shows whether there are more.
            limit = self._limit + 1 if self._limit else None
            selection = reader.select(self._selectors, self._start_ms, self._end_ms, limit=limit)
            labels, warnings = selection.labels, self._warnings(reader, len(selection))
            meter.add_series(len(labels))
            if 0 < self._limit < len(labels):
                labels = labels.take(np.arange(self._limit))
            check_listing(labels, settings.max_reply_size)
            return lambda: enveloped(label_set_chunks(labels), warnings)

        return Plan(Cost(series=survey.series), work)


class LabelNamesLookup(_Lookup):
    def __init__(self, matches: Sequence[str], start_ms: int, end_ms: int, limit: int) -> None:
        super().__init__(Kind.LABEL_NAMES, matches, start_ms, end_ms, limit)

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            meter.add_series(survey.series)
            names = reader.label_names(self._selectors, self._start_ms, self._end_ms)
            return small_answer(names[: self._limit or None], self._warnings(reader, len(names)))

        return Plan(Cost(series=survey.series), work)


class LabelValuesLookup(_Lookup):
    def __init__(self, name: str, matches: Sequence[str], start_ms: int, end_ms: int, limit: int) -> None:
        super().__init__(Kind.LABEL_VALUES, matches, start_ms, end_ms, limit, subject=name)
        self._name = name

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            meter.add_series(survey.series)
            values = reader.label_values(self._name, self._selectors, self._start_ms, self._end_ms)
            meter.reserve(values.nbytes)
            warnings = self._warnings(reader, len(values))
            values = values[: self._limit or None]
            check_reply_bytes(values.nbytes - len(values), settings.max_reply_size)
            return lambda: enveloped(_string_chunks(values), warnings)

        return Plan(Cost(series=survey.series), work)


def _string_chunks(strings: pa.StringArray) -> Iterator[bytes]:
    yield b"["
    for first, end in ranges_within(string_buffers(strings)[0], _CHUNK_BYTES):
        yield b"," * (first > 0) + orjson.dumps(strings[first:end].to_pylist())[1:-1]
    yield b"]"


class MetadataLookup(Read):
    def __init__(self, metric: str, limit: int) -> None:
        super().__init__(Kind.METADATA, metric, key=limit, topic=limit)
        self._limit = limit

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            known = reader.metadata()
            names = ([self.text] if self.text in known else []) if self.text else sorted(known)
            kept = names[: self._limit] if self._limit >= 0 else names
            return small_answer({name: [known[name]._asdict()] for name in kept}, reader.warnings)

        return Plan(Cost(), work)


class CardinalityLookup(Read):
    """In the shape of Prometheus's /status/tsdb. There are no chunks here, so their count is 0."""

    def __init__(self, start_ms: int, end_ms: int, limit: int) -> None:
        minutes = (start_ms // MINUTE_MS, end_ms // MINUTE_MS)
        super().__init__(Kind.CARDINALITY, "status/tsdb", key=(start_ms, end_ms, limit), topic=minutes)
        self._start_ms = start_ms
        self._end_ms = end_ms
        self._limit = limit

    def survey(self, reader: Reader, scans: Sequence[Scan], settings: GuardSettings) -> Survey:
        # Priced but never over the cap: it is needed most when there are too many series.
        cap = settings.max_query_series
        return Survey(min(reader.count_series([], self._start_ms, self._end_ms, cap), cap))

    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan:
        def work() -> Answer:
            meter.add_series(survey.series)
            found = reader.cardinality(self._start_ms, self._end_ms)
            data = {
                "headStats": {
                    "numSeries": found.series,
                    "numLabelPairs": found.label_pairs,
                    "chunkCount": 0,
                    "minTime": self._start_ms,
                    "maxTime": self._end_ms,
                },
                "seriesCountByMetricName": self._top(found.metrics, "series", "metric"),
                "labelValueCountByLabelName": self._top(found.labels, "values", "name"),
                "memoryInBytesByLabelName": self._top(found.labels, "bytes", "name"),
                "seriesCountByLabelValuePair": self._top(found.pairs, "series", "name", "value"),
            }
            return small_answer(data, reader.warnings)

        return Plan(Cost(series=survey.series), work)

    def _top(self, table: pa.Table, count: str, *names: str) -> list[dict[str, Any]]:
        if not table.num_rows:
            return []
        order = [(count, "descending"), *((name, "ascending") for name in names)]
        top = table.take(pc.select_k_unstable(table, self._limit, order)).sort_by(order)
        return [
            {"name": "=".join(row[name] for name in names), "value": row[count]} for row in top.to_pylist()
        ]
