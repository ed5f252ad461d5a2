"""Answers the questions of one statement, all from one reader.

DuckDB gets no file and no index, only what that reader selects. So a statement sees what PromQL would, and a
reader that hides some series hides them here too, with their labels and names.
"""

import difflib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from promlake.common import work
from promlake.common.arrays import arrow_of, ranges_within
from promlake.common.errors import BadInputError, ExecutionError, IncompleteAnswerError, PromlakeError
from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp
from promlake.model.tables import TIMESTAMP
from promlake.query.engine.result import QueryResult
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Aggregate, Expr, children
from promlake.query.promql.parser import parse
from promlake.query.sql.scan_request import Relation, ScanRequest
from promlake.storage.catalog.damage import names_a_file
from promlake.storage.read.reader import Reader

from .blocks import MOST_SERIES, block_of, label_columns
from .fleet.report import JobReport
from .fleet.usage import GpuUsage
from .holdings import Holdings
from .stored_scan import StoredScan

# Runs a range query, given its text, start, end and step.
Evaluate = Callable[[str, int, int, int], QueryResult]

_FLEET_SCANS: dict[str, Any] = {Relation.GPU_USAGE: GpuUsage, Relation.JOB_REPORT: JobReport}
_QUESTIONS = ("label_names", "metadata", "promql", "open", "next", "gaps")
_RESULT_POINTS_A_BLOCK = 2**17
_LONGEST_SHOWN_NAME = 200


class ReaderSource:
    """Any thread may `ask`, which calls one of the other methods."""

    def __init__(self, reader: Reader, meter: Meter, evaluate: Evaluate) -> None:
        self._reader, self._meter, self._evaluate = reader, meter, evaluate
        self._lock = threading.Lock()
        self._scans: dict[int, Iterator[pa.RecordBatch]] = {}
        self._scan_numbers = itertools.count()
        self._read_ahead: dict[int, pa.RecordBatch | PromlakeError | None] = {}
        # DuckDB binds a query twice, and asks each time.
        self.label_names = functools.cache(self._label_names)
        self._result_numbers: dict[tuple[str, int, int, int], int] = {}
        self._results: list[QueryResult] = []

    def ask(self, question: str, *arguments: Any) -> Any:
        if question not in _QUESTIONS:
            raise BadInputError(f"there is no question {str(question)[:100]!r} about the stored data")
        with self._lock:
            return getattr(self, question)(*arguments)

    def _label_names(self, metric: str, start_ms: int, end_ms: int) -> list[str]:
        """Of a metric that has no samples in the range, those that it has on the latest day."""
        reader, selectors = self._reader, [[Matcher(METRIC_NAME, MatchOp.EQUAL, metric)]]
        names = reader.label_names(selectors, start_ms, end_ms) if start_ms <= end_ms else []
        if not names:
            days = reader.days(MIN_TIME_MS, MAX_TIME_MS)[-1:] + reader.days(start_ms, end_ms)[-1:]
            spans_ms = [(day * DAY_MS, (day + 1) * DAY_MS - 1) for day in days]
            with reader.without_warnings():
                names = reader.label_names(selectors, *spans_ms[0]) if days else []
            if not names:
                known = (reader.label_values(METRIC_NAME, [], *span_ms).to_pylist() for span_ms in spans_ms)
                raise self._unknown(metric, {name for some in known for name in some})
        return [name for name in names if name != METRIC_NAME]

    def metadata(self) -> list[tuple[str, ...]]:
        return [(metric, *fields) for metric, fields in sorted(self._reader.metadata().items())]

    def promql(self, query: str, start_ms: int, end_ms: int, step_ms: int) -> tuple[int, list[str]]:
        """The result's number and labels, which only running the query can tell."""
        if step_ms <= 0 or end_ms < start_ms:
            raise BadInputError(
                "promql() needs a step of at least 1ms, and an end that is not before its start"
            )
        key = (query, start_ms, end_ms, step_ms)
        if key not in self._result_numbers:
            result = self._evaluate(*key)
            self._require_undamaged()
            if result.histograms is not None and result.is_histogram.any():
                raise ExecutionError(
                    "promql() gives numbers, and this query returns native histograms: "
                    "apply a function such as histogram_quantile or histogram_count"
                )
            self._result_numbers[key] = len(self._results)
            self._results.append(result)
        labels = self._results[self._result_numbers[key]].labels
        names = {name for name in labels.names if labels.peek(name).codes.any()}
        return self._result_numbers[key], sorted(names | _grouping_labels(parse(query)))

    def open(self, fields: dict[str, Any]) -> int:
        """The number of a new scan."""
        request, number = ScanRequest(**fields), next(self._scan_numbers)
        if request.relation == Relation.PROMQL:
            self._scans[number] = _result_blocks(self._results[request.result], request)
        else:
            self._scans[number] = self._stored_blocks(request)
        return number

    def next(self, scan: int) -> pa.RecordBatch | None:
        self.read_ahead(scan)
        if isinstance(block := self._read_ahead.pop(scan), PromlakeError):
            raise block
        return block

    def read_ahead(self, scan: int) -> None:
        """Make the scan's next block now. It fails only a statement that asks for it."""
        if scan not in self._read_ahead:
            try:
                self._read_ahead[scan] = next(self._scans[scan], None)
            except PromlakeError as error:
                self._read_ahead[scan] = error

    def gaps(self) -> list[str]:
        """Why what was asked for so far may be incomplete."""
        self._require_undamaged()
        return self._reader.warnings

    def _stored_blocks(self, request: ScanRequest) -> Iterator[pa.RecordBatch]:
        holdings = Holdings(self._meter)
        blocks = _FLEET_SCANS.get(request.relation, StoredScan)(self._reader, request, holdings).blocks()
        while True:
            with work.working_for(holdings):
                block = next(blocks, None)
            self._require_undamaged()
            if block is None:
                return holdings.release_all()
            yield block

    def _require_undamaged(self) -> None:
        for warning in filter(names_a_file, self._reader.warnings):
            raise IncompleteAnswerError(f"{warning} Queries that leave out those hours still work.")

    def _unknown(self, metric: str, known: set[str]) -> PromlakeError:
        shown, by_lower_case = metric[:_LONGEST_SHOWN_NAME], {name.lower(): name for name in known}
        nearest = [by_lower_case[name] for name in difflib.get_close_matches(shown.lower(), by_lower_case)]
        advice = (
            f"The nearest names are {', '.join(nearest)}" if nearest else "The view series lists the names"
        )
        message = " ".join([f"There is no metric {shown!r} in that range. {advice}.", *self.gaps()])
        return IncompleteAnswerError(message) if self.gaps() else BadInputError(message)


def _grouping_labels(expression: Expr) -> set[str]:
    """Those in the outermost `by` clauses. A query that selects them must bind even without a result."""
    names, pending = set[str](), [expression]
    while pending:
        if not isinstance(node := pending.pop(), Aggregate):
            pending += children(node)
        elif not node.without:
            names.update(node.grouping)
    return names


def _result_blocks(result: QueryResult, request: ScanRequest) -> Iterator[pa.RecordBatch]:
    for low, high in ranges_within(result.offsets, _RESULT_POINTS_A_BLOCK):
        for first in range(low, high, MOST_SERIES):
            end = min(first + MOST_SERIES, high)
            offsets = result.offsets[first : end + 1]
            points = slice(offsets[0], offsets[-1])
            of_rows = {
                "ts": arrow_of(result.ts_ms[points]).view(TIMESTAMP),
                "value": arrow_of(result.values[points]),
            }
            yield block_of(offsets - offsets[0], label_columns(result.labels, first, end, request), of_rows)
