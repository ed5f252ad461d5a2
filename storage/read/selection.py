"""The series that a query selected, and their rows."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.errors import SamplesExpiredError
from promlake.common.lazy import lazy
from promlake.common.units import HOUR_MS, format_time
from promlake.model.keys import Keys
from promlake.model.labels import LabelTable
from promlake.model.rollups import Rollups, summarise
from promlake.model.rows import Assembled, Piece, Rows, Samples, assemble, erase
from promlake.model.strong_fingerprint import plain_fingerprints
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.catalog.policy import deleted_series
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.rollups.reading import RollupPiece, join

from .counted_estimate import counted_estimate
from .lives import Lives
from .matched_series import MatchedSeries
from .scanner import VALUE_TABLES, Scanner
from .series_keys import SeriesKeys
from .stored_rollups import NO_HOURS, Span, StoredRollups, Unproved

# The width of a span that is read from the samples.
SAMPLES = 0

_FEW_SERIES = 512
_SUMMARISED_AT_ONCE, _SUMMARISED_SAMPLE_BYTES = 1 << 19, 32


def as_samples(rows: Assembled) -> Samples:
    return Samples(rows.offsets, rows.ts_ms, rows.cells.view(np.float64))


def as_rows(rows: Assembled, table: Table) -> Rows:
    if rows.payload is None:
        return Rows(rows.offsets, rows.ts_ms, pa.RecordBatch.from_pylist([], PAYLOADS[table]))
    return Rows(rows.offsets, rows.ts_ms, rows.payload_rows())


class Selection(ABC):
    """Series are grouped by metric, and not sorted by their other labels.

    A series is here if it has rows in an hour that the selected range touches, so it may have none in the
    range itself. All ranges include both ends. `rows` are rising numbers of series, and hours count from the
    epoch. Any thread may read.
    """

    labels: LabelTable
    # A higher estimate is made again, from these series alone.
    most_shared_estimate: float = math.inf

    def __init__(self) -> None:
        self._estimates: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return self.size

    @lazy
    def size(self) -> int:
        return self.labels.size

    @property
    @abstractmethod
    def fingerprints(self) -> NDArray[np.uint64]: ...

    def plain_fingerprints(self) -> NDArray[np.uint64]:
        """As users know them."""
        return plain_fingerprints(self.fingerprints, lambda rows: self.labels.view(rows).to_rows())

    @abstractmethod
    def has_rows(self, table: Table) -> bool:
        """False only if there is none for certain."""

    @abstractmethod
    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled: ...

    @abstractmethod
    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float: ...

    def estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> int:
        return round(self._estimate_rows(table, start_ms, end_ms)) if len(self) else 0

    def estimate_samples(self, start_ms: int, end_ms: int) -> int:
        """Floats and histograms."""
        if self.size and (start_ms, end_ms) not in self._estimates:
            rows = 0.0
            for table in VALUE_TABLES:
                rows += self._estimate_rows(table, start_ms, end_ms)
            if rows > self.most_shared_estimate:
                rows = counted_estimate(self.lives, start_ms, end_ms, self._count_samples)
            self._estimates[start_ms, end_ms] = round(rows)
        return self._estimates.get((start_ms, end_ms), 0)

    def _count_samples(self, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> int:
        return sum(len(self.assembled_of(table, rows, start_ms, end_ms).ts_ms) for table in VALUE_TABLES)

    def split(self, start_ms: int, end_ms: int, max_samples: int) -> list[tuple[int, int]]:
        """Consecutive ranges of series, each with about `max_samples` or fewer."""
        if not len(self):
            return []
        blocks = min(self.estimate_samples(start_ms, end_ms) // max_samples + 1, len(self))
        return list(itertools.pairwise(len(self) * block // blocks for block in range(blocks + 1)))

    def read(self, first: int, end: int, start_ms: int, end_ms: int) -> Samples:
        self.require_samples(start_ms, end_ms)
        return as_samples(self.assembled(Table.SAMPLES, first, end, start_ms, end_ms))

    def read_rows(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Rows:
        return as_rows(self.assembled(table, first, end, start_ms, end_ms), table)

    def assembled_of(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        """Of one series or more, which need not be consecutive."""
        whole = self.assembled(table, int(rows[0]), int(rows[-1]) + 1, start_ms, end_ms)
        if len(whole.offsets) == len(rows) + 1:
            return whole
        starts, ends = whole.offsets[rows - rows[0]], whole.offsets[rows - rows[0] + 1]
        return assemble([Piece(np.arange(len(rows)), starts, ends, *whole[1:])], len(rows))[0]

    @lazy
    def lives(self) -> Lives:
        return Lives.within(len(self))

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        """Those in which `rollup_pieces` will prove most of the series."""
        return NO_HOURS

    def rollup_pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        """Some columns of stored rollups, within `rollup_hours`."""
        return [Unproved(np.arange(len(rows)), span.start_ms, span.end_ms)]

    def expired_hours(
        self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        """Those in which some of the series have only hourly rollups left."""
        return NO_HOURS

    def want_five_minute_rollups(self, start_ms: int) -> None:  # noqa: B027
        """Say that they would have saved work, from that time on."""

    def require_samples(
        self,
        start_ms: int,
        end_ms: int,
        rows: NDArray[np.int64] | None = None,
        remedy: Callable[[], str] = lambda: "Use a range query with a step of 1h",
    ) -> None:
        """Hours whose samples have expired must not pass for idle ones."""
        if len(hours := self.expired_hours(start_ms, end_ms, rows)):
            first, end = (format_time(int(hour) * HOUR_MS) for hour in (hours[0], hours[-1] + 1))
            raise SamplesExpiredError(
                f"This read needs samples from {first} to {end}, where only hourly rollups are kept. "
                f"{remedy()}, or read only times within the retention of samples."
            )

    def read_rollups(
        self,
        rows: NDArray[np.int64],
        spans: Iterable[Span],
        cuts_ms: NDArray[np.int64],
        names: tuple[str, ...],
    ) -> tuple[Rollups, Counter[int]]:
        """Rows for the rising spans, and how many were read at each width.

        Wherever no stored row serves, samples are summarised into runs that end at `cuts_ms`.
        """
        pieces, counts = list[RollupPiece](), Counter[int]()
        for span in spans if len(rows) else ():
            everyone = [Unproved(np.arange(len(rows)), span.start_ms, span.end_ms)]
            for piece in everyone if span.width_ms == SAMPLES else self.rollup_pieces(rows, span, names):
                if isinstance(piece, Unproved):
                    pieces += self._summarised(rows, piece, cuts_ms, names, counts)
                else:
                    pieces.append(piece)
                    counts[span.width_ms] += int((piece.ends - piece.starts).sum())
        return join(pieces, len(rows), names), counts

    def _summarised(
        self,
        rows: NDArray[np.int64],
        unproved: Unproved,
        cuts_ms: NDArray[np.int64],
        names: tuple[str, ...],
        counts: Counter[int],
    ) -> Iterator[RollupPiece]:
        targets, start_ms, end_ms = unproved
        alive = self.lives.rows_between(start_ms, end_ms)
        if not len(targets := targets[np.isin(rows[targets], alive, kind="table")]):
            return
        self.require_samples(start_ms, end_ms, rows[targets])
        expected = self.estimate_samples(start_ms, end_ms) * len(targets) // len(alive)
        for some in np.array_split(targets, min(expected // _SUMMARISED_AT_ONCE + 1, len(targets))):
            with work.holding(_SUMMARISED_SAMPLE_BYTES * expected * len(some) // len(targets)):
                samples = as_samples(self.assembled_of(Table.SAMPLES, rows[some], start_ms, end_ms))
                offsets, ts_ms, columns = summarise(samples, cuts_ms)
            counts[SAMPLES] += len(samples.ts_ms)
            yield RollupPiece(some, offsets[:-1], offsets[1:], ts_ms, {n: columns[n].copy() for n in names})


class StoredSelection(Selection):
    """Of one store. `lives` gives those of some of the matched keys."""

    def __init__(
        self,
        scanner: Scanner,
        matched: MatchedSeries,
        span_ms: tuple[int, int],
        tombstones: Sequence[Tombstone],
        limit: int | None,
        lives: Callable[[Keys], Lives],
        note_demand: Callable[[Iterable[str], int], None],
    ) -> None:
        super().__init__()
        self._note_demand = note_demand
        self._scanner = scanner
        self._span_ms = span_ms
        self._matched = matched
        # A few series are priced by finding their rows, which are kept for the read that follows.
        self._found: dict[tuple[Table, int, int], Assembled] = {}
        series = matched.series()
        if series is None:
            self._firsts: NDArray[np.int64] | slice = slice(limit)
            self._keys = SeriesKeys(matched.keys if limit is None else matched.keys.take(self._firsts), None)
        else:
            self._firsts = series[1][:limit]
            self._keys = SeriesKeys(matched.keys, np.where(series[0] < len(self._firsts), series[0], -1))
        self.keys = self._keys.keys
        self.size = len(self.keys.ids if isinstance(self._firsts, slice) else self._firsts)
        self._key_lives, self._erased = lives, []
        for tombstone in tombstones:
            if tombstone.overlaps(span_ms[0] // HOUR_MS * HOUR_MS, (span_ms[1] // HOUR_MS + 1) * HOUR_MS - 1):
                self._erased.append((tombstone, deleted_series(tombstone, self.labels)))
        self._may_have_histograms = scanner.has_any(Table.HISTOGRAMS, *span_ms)

    @lazy
    def labels(self) -> LabelTable:
        """A query with a kept plan needs none."""
        return self._matched.labels(self._firsts)

    @lazy
    def _rollups(self) -> StoredRollups:
        lives = functools.partial(_series_lives, self._keys, len(self), self._key_lives)
        return StoredRollups(self._scanner, self.labels, self._keys, self._erased, lives)

    @property
    def fingerprints(self) -> NDArray[np.uint64]:
        return self._matched.joined_fingerprints()[self._firsts]

    def lowest_ids(self) -> NDArray[np.int64]:
        return self._keys.lowest_ids(len(self))

    def ids_of(self, marked: NDArray[np.bool_]) -> NDArray[np.int64]:
        return self._keys.of(np.flatnonzero(marked))[0].ids

    def has_rows(self, table: Table) -> bool:
        if table is Table.HISTOGRAMS and not self._may_have_histograms:
            return False
        return len(self) > 0 and self._scanner.might_hold(table, self.keys, *self._span_ms)

    def _estimate_rows(self, table: Table, start_ms: int, end_ms: int) -> float:
        if table is Table.HISTOGRAMS and not self._may_have_histograms:
            return 0
        if (found := self._few_rows(table, start_ms, end_ms)) is None:
            return self._scanner.estimate_rows(table, self.keys, start_ms, end_ms)
        if self._scanner.may_keep(found):
            self._found = {(table, start_ms, end_ms): found}
        return len(found.ts_ms)

    def _few_rows(self, table: Table, start_ms: int, end_ms: int) -> Assembled | None:
        is_found = self._is_few(table) and self._keys.series is None
        return self._scanner.find_rows(self.keys, start_ms, end_ms) if is_found else None

    def _is_few(self, table: Table) -> bool:
        return table is Table.SAMPLES and self.size <= _FEW_SERIES

    def assembled(self, table: Table, first: int, end: int, start_ms: int, end_ms: int) -> Assembled:
        return self.assembled_of(table, np.arange(first, end), start_ms, end_ms)

    def assembled_of(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        if not len(rows) or start_ms > end_ms:
            return assemble([], len(rows))[0]
        found = self._found.pop((table, start_ms, end_ms), None)
        found = (found or self._few_rows(table, start_ms, end_ms)) if len(rows) == self.size else None
        found = found or self._scanned(table, rows, start_ms, end_ms)
        for tombstone, erased in self._erased:
            if erased[rows].any():
                found = erase(found, erased[rows], tombstone.start_ms, tombstone.end_ms)
        return found

    def _scanned(self, table: Table, rows: NDArray[np.int64], start_ms: int, end_ms: int) -> Assembled:
        (keys, targets), are_few = self._keys.of(rows), self._is_few(table)
        is_plain = table is Table.SAMPLES and self._keys.series is None and not are_few
        if is_plain and (found := self._scanner.samples_in_memory(keys, start_ms, end_ms)):
            return found
        return assemble(self._scanner.pieces(table, keys, targets, start_ms, end_ms, are_few), len(rows))[0]

    @lazy
    def lives(self) -> Lives:
        return self._rollups.lives

    def rollup_hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        return self._rollups.hours(width_ms, start_ms, end_ms)

    def rollup_pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> Sequence[RollupPiece | Unproved]:
        return self._rollups.pieces(rows, span, names)

    def expired_hours(
        self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        for day in self._scanner.days(start_ms, end_ms):
            if self._scanner.manifest(day).rollups.expiries:
                return self._rollups.expired_hours(start_ms, end_ms, rows)
        return NO_HOURS

    def want_five_minute_rollups(self, start_ms: int) -> None:
        self._note_demand(self._rollups.metrics, start_ms)


def _series_lives(keys: SeriesKeys, count: int, lives: Callable[[Keys], Lives]) -> Lives:
    found = lives(keys.keys)
    return found if keys.series is None else Lives.of_series(count, [(found, keys.series)])
