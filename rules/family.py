"""Evaluates rules that are alike with one query, and gives each its part of the result.

A rule that gets no part runs its own query. So errors, warnings and limits always belong to one rule.
"""

from __future__ import annotations

import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import PromlakeError
from promlake.common.units import MIN_TIME_MS, MINUTE_MS
from promlake.model.fingerprint import fingerprints_of
from promlake.model.labels import LabelTable
from promlake.model.matchers import Selector
from promlake.query.engine.operators.members import MOST_MERGED_SERIES, TooLargeToMerge, members_of
from promlake.query.engine.provisional import amended
from promlake.query.engine.result import QueryResult
from promlake.query.promql.functions import ValueType
from promlake.query.promql.nodes import MEMBER_LABEL, Expr
from promlake.storage.read.reader import Reader
from promlake.storage.read.selection import Selection

from .alike import FEWEST_MEMBERS, halves_of, merged
from .overdue import Overdue, WatchedSelector

_PAUSE_AFTER_FAILURE_MS = 5 * MINUTE_MS
# Open intervals run again group by group, so the parts of many times may wait for their rules.
_REMEMBERED_TIMES, _MOST_KEPT_VALUES = 256, 1 << 19

log = logging.getLogger(__name__)

Query = Callable[[Expr, Callable[[Reader], Reader]], AbstractContextManager[QueryResult]]


class Member(NamedTuple):
    expr: Expr
    rule_count: int
    watched: Sequence[WatchedSelector]


class _Division(NamedTuple):
    """Member `i` has the rows `order[bounds[i]:bounds[i + 1]]` of the `whole`, which are `labels[i]`."""

    whole: weakref.ref[LabelTable]
    order: NDArray[np.int64]
    bounds: Sequence[int]
    labels: Sequence[LabelTable]


@dataclass(slots=True)
class _Parts:
    """Member `i` has `labels[i]` and `values[bounds[i]:bounds[i + 1]]`."""

    labels: Sequence[LabelTable]
    bounds: Sequence[int]
    values: NDArray[np.float64]
    # As they were before the read began.
    overdue: Mapping[WatchedSelector, Overdue]

    def have_all_that_came(self, overdue: Mapping[WatchedSelector, Overdue], read_ms: int) -> bool:
        for watched, found in overdue.items():
            seen = self.overdue.get(watched)
            if seen is not found and (seen is None or seen.unreadable or seen.earliest_due_ms <= read_ms):
                return False
        return True


@dataclass(slots=True)
class _Reading:
    was_in_doubt: bool
    parts: _Parts | None
    rules_to_serve: int


class Family:
    """Thread-safe. Its rules run at the same times, and the first to ask reads for all.

    It reads each time at most twice: when that is due, and when no series is overdue for it any more.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, self._expr = members, merged([each.expr for each in members])
        self._rule_count = sum(each.rule_count for each in members)
        self._watched = {watched for each in members for watched in each.watched}
        self._lock = threading.Lock()
        self._readings: dict[int, _Reading] = {}
        self._latest_ms = self._resume_ms = MIN_TIME_MS
        # These take over once it reads too much.
        self._halves: list[Family] = []
        self._division: _Division | None = None
        # Each member's fingerprints and labels, which stay one object while they stay the same.
        self._series: dict[int, tuple[bytes, LabelTable]] = {}

    def __len__(self) -> int:
        return len(self._members)

    def part(
        self,
        member: int,
        read_ms: int,
        overdue: Mapping[WatchedSelector, Overdue],
        is_in_doubt: bool,
        query: Query,
    ) -> QueryResult | None:
        """For a rule that knows of these overdue series."""
        with self._lock:
            parts = None if self._halves else self._take_parts(read_ms, is_in_doubt, query)
        if self._halves:
            first, second = self._halves
            half, member = (first, member) if member < len(first) else (second, member - len(first))
            return half.part(member, read_ms, overdue, is_in_doubt, query)
        if parts is None or not parts.have_all_that_came(overdue, read_ms):
            return None
        values = parts.values[parts.bounds[member] : parts.bounds[member + 1]]
        return QueryResult(ValueType.VECTOR, parts.labels[member], *_layout(len(values), read_ms), values)

    def _take_parts(self, read_ms: int, is_in_doubt: bool, query: Query) -> _Parts | None:
        reading = self._readings.get(read_ms)
        if read_ms > self._latest_ms or (not is_in_doubt and (reading is None or reading.was_in_doubt)):
            reading = _Reading(is_in_doubt, self._read(read_ms, query), self._rule_count)
            self._readings[read_ms], self._latest_ms = reading, max(self._latest_ms, read_ms)
            self._forget_oldest()
        if reading is None or (parts := reading.parts) is None:
            return None
        reading.rules_to_serve -= 1
        if not reading.rules_to_serve:
            reading.parts = None
        return parts

    def _forget_oldest(self) -> None:
        if len(self._readings) > _REMEMBERED_TIMES:
            del self._readings[next(iter(self._readings))]
        kept = 0
        for reading in reversed(self._readings.values()):
            if reading.parts is not None and (kept := kept + len(reading.parts.values)) > _MOST_KEPT_VALUES:
                reading.parts = None

    def _read(self, read_ms: int, query: Query) -> _Parts | None:
        if max(read_ms, self._latest_ms) < self._resume_ms:
            return None
        overdue = {each: each.overdue for each in self._watched if each.horizon_ms >= read_ms}
        readers = []

        def through(reader: Reader) -> Reader:
            readers.append(reader)
            return _limited(reader)

        try:
            with query(self._expr, through) as result:
                if not readers[-1].warnings and not result.is_histogram.any():
                    return self._split(result, overdue)
        except TooLargeToMerge:
            if len(self._members) >= 2 * FEWEST_MEMBERS:
                self._halves = list(map(Family, halves_of(self._members)))
                self._readings, self._series, self._division = {}, {}, None
        except PromlakeError:
            pass
        except Exception:
            log.exception("Rules that are alike cannot run as one, and so run one by one")
        self._resume_ms = max(read_ms, self._latest_ms) + _PAUSE_AFTER_FAILURE_MS
        return None

    def _split(self, result: QueryResult, overdue: Mapping[WatchedSelector, Overdue]) -> _Parts:
        # A kept plan has the same labels for as long as it has the same series.
        if self._division is None or self._division.whole() is not result.labels:
            self._division = self._divide(result.labels)
        _, order, bounds, labels = self._division
        return _Parts(labels, bounds, result.values[order], overdue)

    def _divide(self, whole: LabelTable) -> _Division:
        members = members_of(whole)
        order = np.argsort(members, kind="stable")
        bounds = members[order].searchsorted(np.arange(len(self._members) + 1)).tolist()
        rows = whole.view(order, set(whole.names) - {MEMBER_LABEL}).to_rows()
        fingerprints, labels = fingerprints_of(rows), []
        for member, (first, end) in enumerate(itertools.pairwise(bounds)):
            key = fingerprints[first:end].tobytes()
            if (series := self._series.get(member)) is None or series[0] != key:
                series = self._series[member] = key, LabelTable.from_rows(rows.take(np.arange(first, end)))
            labels.append(series[1])
        return _Division(weakref.ref(whole), order, bounds, labels)


@functools.lru_cache(32)
def _layout(size: int, time_ms: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A vector's offsets and times."""
    return np.arange(size + 1), np.full(size, time_ms)


def _limited(reader: Reader) -> Reader:
    def select(selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Selection:
        selection = reader.select(selectors, start_ms, end_ms, MOST_MERGED_SERIES + 1)
        if len(selection) > MOST_MERGED_SERIES:
            raise TooLargeToMerge
        return selection

    return amended(reader, select)
