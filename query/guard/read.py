"""What the guard needs to know about a read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from promlake.model.matchers import MatchOp, Selector
from promlake.query.meter import Cost, Meter

from .settings import GuardSettings

if TYPE_CHECKING:
    from promlake.storage.read.reader import Reader

# A value that no real filter asks for: a matcher that accepts it accepts nearly anything.
_ARBITRARY_VALUE = "zq7_arbitrary"


class Kind(StrEnum):
    SERIES = "series"
    LABEL_NAMES = "labels"
    LABEL_VALUES = "label_values"
    METADATA = "metadata"
    CARDINALITY = "cardinality"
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

    @property
    def is_lookup(self) -> bool:
        """Answered from the index alone."""
        return self in _LOOKUPS


_LOOKUPS = frozenset({Kind.SERIES, Kind.LABEL_NAMES, Kind.LABEL_VALUES, Kind.METADATA, Kind.CARDINALITY})


class Scan(NamedTuple):
    """A selector, and the time range that it reads."""

    selector: Selector
    start_ms: int
    end_ms: int

    @property
    def names_a_value(self) -> bool:
        """Whether a matcher asks for exact values, as in `up` or {job=~"a|b"}, not just for a pattern."""
        return any(
            bool(matcher.value)
            if matcher.op is MatchOp.EQUAL
            else matcher.op is MatchOp.REGEX and matcher.literals is not None and not matcher.matches_empty
            for matcher in self.selector
        )

    @property
    def is_catch_all(self) -> bool:
        """Whether no matcher asks for anything in particular, as in {le!=""} or {__name__=~".+"}."""
        return not self.names_a_value and all(
            matcher.is_negated or matcher.matches_empty or matcher.matches(_ARBITRARY_VALUE)
            for matcher in self.selector
        )


class Survey(NamedTuple):
    """Counts from the index, taken before any series is collected."""

    series: int = 0
    catch_all_series: int = 0


# Makes the reply's bytes. If the read is shared, it is called once for each client.
Answer = Callable[[], Iterable[bytes]]


class Plan(NamedTuple):
    estimate: Cost
    work: Callable[[], Answer]


class Read(ABC):
    """The guard calls `parse` once, then `survey`, `plan` and the plan's work, never on the event loop.

    It may abandon a plan at any point before the reply's first byte, and ask for another.
    """

    def __init__(
        self, kind: Kind, text: str, key: Hashable | None = None, topic: Hashable | None = None
    ) -> None:
        """Reads with equal `key` have the same answer, and with equal `topic` about the same price."""
        self.kind = kind
        self.text = text
        self.key = None if key is None else (kind, text, key)
        # A hash, because topics are remembered and a text may be megabytes long.
        self.topic = None if topic is None else hash((kind, text, topic))

    def parse(self) -> Sequence[Scan]:
        return ()

    def is_catch_all(self, scan: Scan) -> bool:
        return self.kind is not Kind.FORWARDED and scan.is_catch_all

    def survey(self, reader: Reader, scans: Sequence[Scan], settings: GuardSettings) -> Survey:
        series = catch_all_series = 0
        for scan in scans:
            if series > settings.max_query_series:
                break
            room = settings.max_query_series - series
            count = reader.count_series([scan.selector], scan.start_ms, scan.end_ms, stop_after=room)
            series += count
            if count and self.is_catch_all(scan):
                catch_all_series += count
        return Survey(series, catch_all_series)

    @abstractmethod
    def plan(self, reader: Reader, meter: Meter, survey: Survey, settings: GuardSettings) -> Plan: ...
