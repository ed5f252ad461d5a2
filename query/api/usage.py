"""Which metrics are read, so that those that nobody reads can be dropped."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.durable import read_document, write_document
from promlake.common.errors import DamagedFileError
from promlake.common.units import HOUR_MS, MAX_TIME_MS, now_ms
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp, Selector
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange
from promlake.query.meter import Meter
from promlake.storage.layout import Layout
from promlake.storage.read.reader import Reader

from .envelope import Envelope
from .sql_metrics import metrics_read_by

logger = logging.getLogger(__name__)

# As in /api/v1/status/tsdb.
ACTIVE_MS = 2 * HOUR_MS
_ONE_OF_SEVERAL = (
    "Only the reads sent to this server are seen here, and others that share its bucket may use any metric. "
    "So it cannot know which are unused, and lists none."
)

_DOCUMENT, _VERSION = "metric usage", 1
# Typing in an editor causes the others. Dashboard variables use series and label values.
_IGNORED = {
    Kind.COMPLETION,
    Kind.LABEL_NAMES,
    Kind.METADATA,
    Kind.CARDINALITY,
    Kind.QUERY_COST,
    Kind.FORMAT_QUERY,
}
# Clients choose what is remembered, so each table is bounded.
_CAPACITY = {"names": 50_000, "patterns": 500, "selectors": 500, "unbounded": 5}
_MAX_CHARACTERS = 1000
_MAX_NAMES_IN_A_READ = 2000
_MAX_MATCHERS = 10
_SHOWN_SELECTORS = 20
_SAVE_SECONDS = 60
_SAVE_NEWS_SECONDS = 1

# A table, and a key in it.
_Use = tuple[str, str]


class MetricUsage:
    """Thread-safe. Each table maps a key to when it was last read, the oldest first.

    `names` and `patterns` are of metrics. `selectors` name none, as in {job="x"}, so the index says which
    they read. `unbounded` has the texts of reads that may have read any.
    """

    def __init__(self, directory: Path) -> None:
        self._path = Layout(directory).state / "usage.json"
        self._lock = threading.Lock()  # Guards the next five.
        self._tables: dict[str, dict[str, int]] = {name: {} for name in _CAPACITY}
        self._since_ms = now_ms()
        self._watched_before_ms = 0
        self._earliest_selected_ms = MAX_TIME_MS
        self._has_news = False
        self._started = time.monotonic()
        try:
            saved = read_document(self._path, _DOCUMENT, _VERSION)
            self._tables = {name: saved["tables"].get(name, {}) for name in _CAPACITY}
            # A record without selectors has missed reads, so its time does not count as watched.
            if "selectors" in saved["tables"]:
                self._since_ms, self._watched_before_ms = saved["since_ms"], saved["watched_ms"]
                self._earliest_selected_ms = saved["earliest_selected_ms"]
        except FileNotFoundError:
            pass
        except DamagedFileError as error:
            logger.warning("%s; watching the use of metrics starts again", error)
        self._stopping = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="usage", daemon=True)
        self._saver.start()

    def close(self) -> None:
        self._stopping.set()
        self._saver.join()
        self._save()

    def record(self, kind: Kind, text: str, scans: Sequence[SelectorRange]) -> None:
        """The guard's hook."""
        if kind in _IGNORED:
            return
        uses = _uses_of_sql(text) if kind is Kind.SQL else []
        earliest_ms = MAX_TIME_MS
        for scan in scans:
            found = _uses_of_scan(scan, kind, text)
            uses += found
            if found and found[0][0] == "selectors":
                earliest_ms = min(earliest_ms, scan.start_ms)
        time_ms = now_ms()
        with self._lock:
            self._earliest_selected_ms = min(self._earliest_selected_ms, earliest_ms)
            for name, key in uses:
                table = self._tables[name]
                self._has_news |= table.pop(key, None) is None
                table[key] = time_ms
                if len(table) > _CAPACITY[name]:
                    forgotten_ms = table.pop(next(iter(table)))
                    if name != "unbounded":  # Nothing can be said any more about the time up to then.
                        self._since_ms = max(self._since_ms, forgotten_ms)

    def report(
        self, reader: Reader, meter: Meter, limit: int, start_ms: int = 0, is_shared: bool = False
    ) -> dict[str, Any]:
        """The active metrics that were not read from `start_ms` on. Limit 0 lists them all.

        `is_shared`: other servers read the same metrics, so none is known to be unused.
        """
        state, end_ms = self._state(), now_ms()
        tables = {
            name: {key: time_ms for key, time_ms in table.items() if time_ms >= start_ms}
            for name, table in state["tables"].items()
        }
        active = reader.cardinality(end_ms - ACTIVE_MS, end_ms)
        meter.add_series(active.series)
        unused = active.metrics.select(["metric", "series"]).sort_by("metric")
        unused = unused[:0] if is_shared or tables["unbounded"] else unused
        shortened = pc.utf8_slice_codeunits(_names_of(unused), 0, _MAX_CHARACTERS)
        unused = unused.filter(pc.invert(pc.is_in(shortened, pa.array(list(tables["names"]), pa.string()))))
        for pattern in tables["patterns"]:
            meter.checkpoint()
            unused = unused.filter(~Matcher(METRIC_NAME, MatchOp.REGEX, pattern).accepts(_names_of(unused)))
        selectors = list(map(_selector_of, tables["selectors"]))
        if selectors and len(unused):
            first_ms = min(state["earliest_selected_ms"], end_ms - ACTIVE_MS)
            selected = reader.label_values(METRIC_NAME, selectors, first_ms, end_ms)
            unused = unused.filter(pc.invert(pc.is_in(_names_of(unused), selected)))
        since_ms = min(max(state["since_ms"], start_ms), end_ms)
        return {
            "since": since_ms / 1000,
            "watchedSeconds": max(state["watched_ms"] - (since_ms - state["since_ms"]), 0) / 1000,
            "metrics": len(active.metrics),
            "unusedMetrics": len(unused),
            "unusedSeries": pc.sum(unused["series"]).as_py() or 0,
            "unused": unused.sort_by([("series", "descending")])[: limit or None].to_pylist(),
            "namelessSelectors": [_text_of(selector) for selector in selectors[::-1][:_SHOWN_SELECTORS]],
            "readsOfEverything": [
                {"query": text, "time": time_ms / 1000}
                for text, time_ms in reversed(tables["unbounded"].items())
            ],
            "isKnown": not is_shared and not tables["unbounded"],
        }

    def _state(self) -> dict[str, Any]:
        with self._lock:
            watched_ms = self._watched_before_ms + int((time.monotonic() - self._started) * 1000)
            return {
                "since_ms": self._since_ms,
                "watched_ms": max(min(watched_ms, now_ms() - self._since_ms), 0),
                "earliest_selected_ms": self._earliest_selected_ms,
                "tables": {name: dict(table) for name, table in self._tables.items()},
            }

    def _keep_saving(self) -> None:
        saved = time.monotonic()
        while not self._stopping.wait(_SAVE_NEWS_SECONDS):
            if self._has_news or time.monotonic() - saved > _SAVE_SECONDS:
                self._save()
                saved = time.monotonic()

    def _save(self) -> None:
        with self._lock:
            self._has_news = False
        try:
            write_document(self._path, _DOCUMENT, _VERSION, self._state())
        except OSError as error:
            logger.warning("Cannot save the use of metrics, and will try again: %s", error)


class UsageReport(Read):
    """The arguments are those of `MetricUsage.report`."""

    def __init__(self, usage: MetricUsage, limit: int, start_ms: int, is_shared: bool) -> None:
        super().__init__(Kind.CARDINALITY, "status/usage")
        self._usage, self._limit, self._start_ms, self._is_shared = usage, limit, start_ms, is_shared

    def parse(self) -> Sequence[SelectorRange]:
        end_ms = now_ms()
        return [SelectorRange([], end_ms - ACTIVE_MS, end_ms)]

    def answer(self, attempt: Attempt) -> Envelope:
        reader = attempt.reader
        report = self._usage.report(reader, attempt.meter, self._limit, self._start_ms, self._is_shared)
        return Envelope.around(report, [*[_ONE_OF_SEVERAL] * self._is_shared, *reader.warnings])


def _uses_of_scan(scan: SelectorRange, kind: Kind, text: str) -> list[_Use]:
    """What is too long to remember is left out of a selector, which then only matches more."""
    for matcher in scan.selector:
        if matcher.name == METRIC_NAME and not matcher.is_negated:
            if matcher.op is MatchOp.EQUAL:
                return [("names", matcher.value[:_MAX_CHARACTERS])]
            if matcher.literals is not None and len(matcher.literals) <= _MAX_NAMES_IN_A_READ:
                return [("names", name[:_MAX_CHARACTERS]) for name in matcher.literals.to_pylist()]
            if len(matcher.value) <= _MAX_CHARACTERS and not SelectorRange([matcher], 0, 0).is_catch_all:
                return [("patterns", matcher.value)]
    # Editors and browsers of metrics list names in these ways.
    if kind.is_lookup and (scan.is_catch_all or text.startswith(f"{METRIC_NAME} ")):
        return []
    matchers = [
        (matcher.name, matcher.op.value, matcher.value)
        for matcher in scan.selector[:_MAX_MATCHERS]
        if len(matcher.name) + len(matcher.value) <= _MAX_CHARACTERS
        and (matcher.name != METRIC_NAME or matcher.value not in (".*", ".+"))
    ]
    return [("selectors", orjson.dumps(matchers).decode())] if matchers else [_unbounded(text)]


def _uses_of_sql(query: str) -> list[_Use]:
    filters = metrics_read_by(query)
    if filters is None or any(len(each.text) > _MAX_CHARACTERS for each in filters):
        return [_unbounded(query)]
    return [("names" if each.kind == "name" else "patterns", each.text) for each in filters]


def _unbounded(text: str) -> _Use:
    return "unbounded", text[:_MAX_CHARACTERS]


def _selector_of(key: str) -> Selector:
    return [Matcher(name, MatchOp(op), value) for name, op, value in orjson.loads(key)]


def _text_of(selector: Selector) -> str:
    return "{" + ", ".join(f'{matcher.name}{matcher.op}"{matcher.value[:100]}"' for matcher in selector) + "}"


def _names_of(metrics: pa.Table) -> pa.StringArray:
    return metrics["metric"].cast(pa.string()).combine_chunks()
