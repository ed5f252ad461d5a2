"""How a read is declared to the guard."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from promlake.common.lazy import lazy
from promlake.model.matchers import MatchOp, Selector
from promlake.query.meter import Cost, Meter

from .settings import GuardSettings

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader

    from .view import View

# A value that no real filter asks for: a matcher that accepts it accepts nearly anything.
_ARBITRARY_VALUE = "zq7_arbitrary"


class Kind(StrEnum):
    SERIES = "series"
    LABEL_NAMES = "labels"
    LABEL_VALUES = "label_values"
    METADATA = "metadata"
    CARDINALITY = "cardinality"
    # The console's own: a label's values for its editor, and the data of a page.
    COMPLETION = "completion"
    CONSOLE = "console"
    QUERY = "query"
    QUERY_RANGE = "query_range"
    QUERY_COST = "query_cost"
    FORMAT_QUERY = "format_query"
    EXEMPLARS = "exemplars"
    REMOTE_READ = "remote_read"
    FEDERATE = "federate"
    SQL = "sql"
    RULE = "rule"
    # A query node's call to a writer. The query node has admitted and charged the read that it is part of.
    FORWARDED = "forwarded"

    def __init__(self, name: str) -> None:
        # Answered from the index alone.
        self.is_lookup = name in ("series", "labels", "label_values", "metadata", "cardinality", "completion")
        # No budget and no blocked pattern applies to it, and it is never wide.
        self.is_internal = name in ("rule", "forwarded")


class SelectorRange(NamedTuple):
    """A selector, and the time range that it reads."""

    selector: Selector
    start_ms: int
    end_ms: int

    @property
    def names_a_value(self) -> bool:
        """Whether a matcher asks for exact values, as in `up` or {job=~"a|b"}, not just for a pattern."""
        for matcher in self.selector:
            if matcher.op is MatchOp.EQUAL and matcher.value:
                return True
            if matcher.op is MatchOp.REGEX and matcher.literals is not None and not matcher.matches_empty:
                return True
        return False

    @property
    def is_catch_all(self) -> bool:
        """Whether no matcher asks for anything in particular, as in {le!=""} or {__name__=~".+"}."""
        return not self.names_a_value and all(
            matcher.is_negated or matcher.matches_empty or matcher.matches(_ARBITRARY_VALUE)
            for matcher in self.selector
        )


class SeriesCount(NamedTuple):
    """From the index, before any series is collected."""

    series: int = 0
    catch_all_series: int = 0


class Attempt:
    """One try at answering a read, on one view of the store. `series` is what `Read.count` found."""

    reader: Reader
    is_tiny = False

    def __init__(self, meter: Meter, settings: GuardSettings, series: int, change_count: int) -> None:
        self.meter, self.settings, self.series = meter, settings, series
        self.change_count = change_count
        self.estimate = Cost()
        # Whatever `Read.estimate` has built for `Read.answer`.
        self.prepared: Any = None

    @lazy
    def resources(self) -> ExitStack:
        return ExitStack()

    def close(self) -> None:
        self.prepared = None
        self.resources.close()


class Read(ABC):
    """Subclass this for each kind of read. Only `answer` is required.

    The guard calls `parse`, `count`, `estimate` and `answer` in that order, on a thread. Until the reply's
    first byte it may give up an attempt and repeat steps, so keep large things on the attempt.
    """

    may_compress = True
    # Whether to try it on the event loop first. It must then call `work.before_waiting` wherever it may wait.
    may_be_tiny = False
    # Of a range query. A panel keeps it until someone chooses another range.
    step_ms = 0
    # What `parse` returned.
    ranges: Sequence[SelectorRange] = ()
    # Its client's. `Attempt.reader` keeps to it already, but a cache must have it in its key.
    view: View | None = None

    def __init__(self, kind: Kind, text: str, key: Hashable | None = None) -> None:
        """Reads with equal kind, text and `key` have the same answer, and may share a run."""
        self.kind = kind
        self.text = text
        self.key = None if key is None else (kind, text, key)

    def parse(self) -> Sequence[SelectorRange]:
        return ()

    def is_catch_all(self, selected: SelectorRange) -> bool:
        return selected.is_catch_all

    def count(self, attempt: Attempt) -> SeriesCount:
        return self.count_ranges(attempt, self.ranges)

    def count_ranges(self, attempt: Attempt, ranges: Sequence[SelectorRange]) -> SeriesCount:
        series = catch_all_series = 0
        for selected in ranges:
            if (room := attempt.settings.max_query_series - series) < 0:
                break
            selector, start_ms, end_ms = selected
            count = attempt.reader.count_series([selector], start_ms, end_ms, stop_after=room)
            series += count
            if count and self.is_catch_all(selected):
                catch_all_series += count
        return SeriesCount(series, catch_all_series)

    def estimate(self, attempt: Attempt) -> Cost:
        return Cost(series=attempt.series)

    @abstractmethod
    def answer(self, attempt: Attempt) -> Iterable[bytes]:
        """The reply's body. A generator is pulled as the client reads, and closed at the end.

        With a `key`, it is iterated once for each client, so it cannot be a generator.
        """
