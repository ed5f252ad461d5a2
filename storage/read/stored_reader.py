"""A snapshot of one store, or of one writer's files in a bucket."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.units import DAY_MS, MIB
from promlake.model.batch import MetricMetadata
from promlake.model.keys import Keys
from promlake.model.labels import (
    METRIC_NAME,
    ONLY_EMPTY,
    LabelColumn,
    LabelRows,
    LabelTable,
    sorted_dictionary,
)
from promlake.model.labels.column import SMALL_TEXT_BYTES, text_size
from promlake.model.matchers import Selector
from promlake.model.rows import Assembled, Piece, assemble, erase
from promlake.model.tables import Table
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.policy import deleted_series
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.head.changes import Changes
from promlake.storage.head.head import HeadView
from promlake.storage.index.cardinality import SeriesCounts, count_cardinality
from promlake.storage.index.hours import hour_bits
from promlake.storage.index.segment import Segment

from .known_matches import Recall
from .lives import Lives
from .matched_series import Match, MatchedSeries, ids_of_series
from .narrowing import Narrowing
from .reader import DaySeries, Reader
from .scanner import VALUE_TABLES, Scanner
from .selection import StoredSelection
from .series_keys import SeriesKeys

# A request is usually priced and then run, which matches its selectors twice.
_REMEMBERED_ROWS, _QUICKLY_MATCHED_ROWS = 1_000_000, 512
_PAIR_OF = operator.attrgetter("pair")
_UNITED_AT_ONCE, _BRIEFLY_UNITED = 64 * 1024, 4096
# Across days, up to this many distinct series are counted exactly; more, to within about 1%.
COUNTED_EXACTLY = 256 * 1024
_COUNTED_AT_ONCE = 4096
# Counted for each, so that few are kept: one may keep its whole segment in memory.
_SMALL_COLUMN_BYTES = SMALL_TEXT_BYTES // 32


class StoreView(NamedTuple):
    """What a reader sees. `warnings` tells of damage in a time range."""

    scanner: Scanner
    segments: Callable[[Manifest], Iterator[Segment]]
    tombstones: Sequence[Tombstone] = ()
    metadata: Mapping[str, MetricMetadata] = {}
    warnings: Callable[[int, int], list[str]] = lambda start_ms, end_ms: []
    release: Callable[[], None] = lambda: None
    # Whether a series has only one id within a day. Not so once a writer's old disk has come back after
    # its replacement took the same series.
    one_id_a_day: bool = True
    # Told of metrics whose 5-minute rollups would save work, and from when.
    note_demand: Callable[[Iterable[str], int], None] = lambda metrics, start_ms: None
    offer_narrowing: Callable[[Narrowing], None] = lambda narrowing: None


class StoredReader(Reader):
    """The files that it uses stay until it closes."""

    def __init__(self, view: StoreView, changes: Changes, change_count: int) -> None:
        self._changes = changes
        self.change_count = change_count
        self.scanner, self.note_demand = view.scanner, view.note_demand
        self._view = view
        self._spans_ms: set[tuple[int, int]] = set()
        self._remembered: dict[Any, dict[tuple[weakref.ref[Segment], int], NDArray[np.int64]]] = {}
        self._remembered_rows = 0
        self._will_repeat = False
        self._selections: list[weakref.ref[StoredSelection]] = []
        self._narrowing: Narrowing | None = None

    def close(self) -> None:
        self._view.release()

    @property
    def changes(self) -> Changes:
        return self._changes

    @property
    def warnings(self) -> list[str]:
        found = (warning for span_ms in list(self._spans_ms) for warning in self._view.warnings(*span_ms))
        return sorted(set(found))

    @contextmanager
    def without_warnings(self) -> Iterator[None]:
        before = set(self._spans_ms)
        try:
            yield
        finally:
            self._spans_ms = before

    def will_repeat(self) -> None:
        self._will_repeat = True

    def finish_selecting(self) -> None:
        if self._narrowing is None:
            self._narrowing = Narrowing(self.scanner, self._selections)
            self._view.offer_narrowing(self._narrowing)

    def metadata(self) -> Mapping[str, MetricMetadata]:
        return self._view.metadata

    def select(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> StoredSelection:
        if self._narrowing is not None:
            self._narrowing.call_off()
            self._narrowing = None
        matched = self.matched_series(selectors, start_ms, end_ms, limit)
        lives, tombstones = functools.partial(self.lives, selectors, start_ms, end_ms), self._view.tombstones
        selection = StoredSelection(
            self.scanner, matched, (start_ms, end_ms), tombstones, limit, lives, self.note_demand
        )
        self._selections.append(weakref.ref(selection))
        return selection

    def lives(self, selectors: Sequence[Selector], start_ms: int, end_ms: int, keys: Keys) -> Lives:
        """Of some of the keys that the selectors match."""
        heads = [head for view in self.scanner.generations for head in view.heads.values()]
        return Lives.of_keys(keys.ids, self._matches(selectors, start_ms, end_ms), heads)

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        return list(filter(self.scanner.has_series, self.scanner.days(start_ms, end_ms)))

    def select_in_day(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> DaySeries:
        selection = self.select(selectors, start_ms, end_ms)
        has_deletes = any(tombstone.overlaps(start_ms, end_ms) for tombstone in self._view.tombstones)
        ids, day = selection.lowest_ids(), start_ms // DAY_MS
        is_part_of_day = len(ids) > 0 and end_ms - start_ms < DAY_MS - 1
        if is_part_of_day and any(segment.has_strong_fingerprints for segment in self._segments(day)):
            ids = self._lowest_ids_of_twins(selectors, day, ids)
        return DaySeries(selection, ids, has_deletes)

    def _lowest_ids_of_twins(
        self, selectors: Sequence[Selector], day: int, ids: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """A series must show one id in all hours of a date, whichever of its twins has rows in them."""
        with self.without_warnings():
            matched = self.matched_series(selectors, day * DAY_MS, (day + 1) * DAY_MS - 1)
        if (found := matched.series()) is None:
            return ids
        (series, firsts), order = found, np.argsort(matched.keys.ids)
        lowest = SeriesKeys(matched.keys, series).lowest_ids(len(firsts))
        return lowest[series[order[matched.keys.ids.searchsorted(ids, sorter=order)]]]

    def matched_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> MatchedSeries:
        """The keys of those series, or of at least `limit` of them."""
        matched = MatchedSeries(self.scanner.caches.dictionaries, one_id_a_day=self._view.one_id_a_day)
        waiting: list[Match] = []
        waiting_rows = 0
        recall = self._recall(selectors, start_ms, end_ms)
        for segment, rows in self._matches(selectors, start_ms, end_ms, recall=recall):
            # Days mostly repeat each other, so uniting as they come keeps memory to about one day's worth.
            if waiting_rows > _UNITED_AT_ONCE and waiting[-1][0].day != segment.day:
                matched.add(waiting)
                waiting, waiting_rows = [], 0
            # Twins are two rows of one series.
            waiting.append((segment, rows[: limit and limit * (1 + segment.has_strong_fingerprints)]))
            waiting_rows += len(waiting[-1][1])
            if waiting_rows > _BRIEFLY_UNITED:
                work.before_large_step()
            if limit is not None and len(matched.keys) + waiting_rows >= limit:
                matched.add(waiting)
                waiting, waiting_rows = [], 0
                series = matched.series()
                if len(matched.keys if series is None else series[1]) >= limit:
                    break
        if waiting and recall and recall.known and limit is None and not len(matched.keys):
            matched.add_all(waiting, recall.known)
        elif waiting:
            matched.add(waiting)
        return matched

    def rows_of_series(
        self, fingerprints: NDArray[np.uint64], labels: LabelRows, start_ms: int, end_ms: int
    ) -> dict[Table, Assembled]:
        """The samples and histograms of series known by distinct fingerprints, and of their twins."""
        pieces: dict[Table, list[Piece]] = {table: [] for table in VALUE_TABLES}
        scanner, metrics = self.scanner, labels.column(METRIC_NAME)
        for day in filter(scanner.has_series, scanner.days(start_ms, end_ms)):
            for ids in ids_of_series(list(self._segments(day)), fingerprints, labels):
                if len(known := np.flatnonzero(ids >= 0)):
                    known = known[np.lexsort((ids[known], metrics.codes[known]))]
                    span_ms = max(start_ms, day * DAY_MS), min(end_ms, (day + 1) * DAY_MS - 1)
                    for table, found in pieces.items():
                        found += scanner.pieces(table, Keys(metrics.take(known), ids[known]), known, *span_ms)
        rows = {table: assemble(found, len(fingerprints))[0] for table, found in pieces.items()}
        for tombstone in self._view.tombstones:
            if tombstone.overlaps(start_ms, end_ms):
                erased = deleted_series(tombstone, LabelTable.from_rows(labels))
                for table in rows:
                    rows[table] = erase(rows[table], erased, tombstone.start_ms, tombstone.end_ms)
        return rows

    def count_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, stop_after: int | None = None
    ) -> int:
        days = self.scanner.days(start_ms, end_ms)
        distinct = _DistinctCount() if sum(map(self.scanner.has_series, days)) > 1 else None
        by_day = dict.fromkeys(days, 0)
        count = 0
        recall = self._recall(selectors, start_ms, end_ms)
        for segment, rows in self._matches(selectors, start_ms, end_ms, will_repeat=True, recall=recall):
            by_day[segment.day] += len(rows)
            count = max(count, by_day[segment.day])
            if distinct is not None and (stop_after is None or count <= stop_after):
                count = max(count, distinct.add(segment, rows))
            if stop_after is not None and count > stop_after:
                break
        return count if distinct is None else max(count, distinct.count())

    def count_index_rows(self, start_ms: int, end_ms: int) -> int:
        days = self.scanner.days(start_ms, end_ms)
        generations = self.scanner.generations
        unflushed = (new for view in generations for day, new in view.new_series.items() if day in days)
        published = sum(file.series for day in days for file in self.scanner.manifest(day).series)
        return published + sum(len(segment) for new in unflushed for segment in new.segments())

    def label_names(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[str]:
        names: set[str] = set()
        for segment, rows in self._matches(
            selectors, start_ms, end_ms, lambda s: not names.issuperset(s.names)
        ):
            names.update(segment.names_used(rows))
        return sorted(names)

    def label_values(
        self, name: str, selectors: Sequence[Selector], start_ms: int, end_ms: int
    ) -> pa.StringArray:
        found, found_bytes, distinct_bytes = [ONLY_EMPTY], 0, 0
        # A variable has a little in each of several segments, which one call can unite.
        small: list[LabelColumn] = []
        small_bytes = 0
        for segment, rows in self._matches(selectors, start_ms, end_ms, lambda s: name in s.names):
            column = segment.column(name, rows)
            size_bytes = column.codes.nbytes + text_size(column.values) + _SMALL_COLUMN_BYTES
            if small_bytes + size_bytes <= SMALL_TEXT_BYTES:
                small.append(column)
                small_bytes += size_bytes
                continue
            found_bytes += column.used_bytes()
            # Joining them and making them distinct takes several copies.
            with work.holding(4 * found_bytes):
                found.append(column.compact().values)
                if len(found) > 2 and found_bytes > 2 * max(distinct_bytes, MIB):
                    found = [pc.unique(pa.concat_arrays(found))]
                    found_bytes = distinct_bytes = found[0].nbytes
        if small:
            found.append(LabelColumn.united(small).values)
        if len(found) <= 2 and not distinct_bytes:  # One dictionary is in order already.
            return found[-1][1:]
        with work.holding(4 * found_bytes):
            return sorted_dictionary(pa.concat_arrays(found))[1][1:]

    def cardinality(self, start_ms: int, end_ms: int, selectors: Sequence[Selector] = ()) -> SeriesCounts:
        """Of a range over several days, that of the day with the most series in it."""
        days = self.scanner.days(start_ms, end_ms)
        spans_ms = [(max(start_ms, day * DAY_MS), min(end_ms, (day + 1) * DAY_MS - 1)) for day in days]
        if len(spans_ms) > 1:
            start_ms, end_ms = max(reversed(spans_ms), key=lambda span: self.count_series(selectors, *span))
        return count_cardinality(self._matches(selectors, start_ms, end_ms), self.scanner.checkpoint)

    def _matches(
        self,
        selectors: Sequence[Selector],
        start_ms: int,
        end_ms: int,
        is_wanted: Callable[[Segment], bool] | None = None,
        will_repeat: bool = False,
        recall: Recall | None = None,
    ) -> Iterator[Match]:
        """Each segment's matching series that have rows in the range, newest day first."""
        self._spans_ms.add((start_ms, end_ms))
        scanner, key = self.scanner, tuple(map(tuple, selectors))
        remembered = self._remembered.get(key) if self._remembered else None
        is_costly = len(key) != 1 or not all(map(_PAIR_OF, key[0]))
        for day in reversed(scanner.days(start_ms, end_ms)):
            wanted, heads = hour_bits(day, start_ms, end_ms), []
            for view in scanner.generations:
                for head in view.heads.values():
                    if head.hours_in(day) & wanted:
                        heads.append(head)
            for segment in self._segments(day):
                scanner.checkpoint()
                if not (heads or segment.any_hours & wanted) or (is_wanted and not is_wanted(segment)):
                    continue
                # Not by name: a segment that was fetched again lacks the rows until it has matched them.
                rows = remembered.get((weakref.ref(segment), wanted)) if remembered else None
                if rows is None:
                    rows = recall.match(segment) if recall else segment.match(selectors)
                    is_costly |= len(rows) > _QUICKLY_MATCHED_ROWS
                    if len(rows) and not segment.common_hours & wanted:
                        rows = _with_rows_in(wanted, segment, rows, heads)
                    if (will_repeat or is_costly) and self._remembered_rows + len(rows) <= _REMEMBERED_ROWS:
                        self._remembered_rows += len(rows) + 64
                        remembered = remembered or self._remembered.setdefault(key, {})
                        remembered[weakref.ref(segment), wanted] = rows
                if len(rows):
                    yield segment, rows
        if recall and (is_costly or self._will_repeat):
            recall.keep()

    def _recall(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> Recall | None:
        """None for one node's series, which are matched quickly and often only once."""
        is_narrow = len(selectors) == 1 and len(selectors[0]) > 1 and all(map(_PAIR_OF, selectors[0]))
        if is_narrow and not self._will_repeat:
            return None
        return Recall(self.scanner.caches.matches, selectors, range(start_ms // DAY_MS, end_ms // DAY_MS + 1))

    def _segments(self, day: int) -> Iterator[Segment]:
        manifest = self.scanner.manifest(day)
        yield from self._view.segments(manifest)
        for view in self.scanner.generations:
            if day in view.new_series:
                published = {file.name for file in manifest.series}
                unflushed = view.new_series[day].segments()
                yield from (segment for segment in unflushed if segment.name not in published)


def _with_rows_in(
    hours: int, segment: Segment, rows: NDArray[np.int64], heads: Sequence[HeadView]
) -> NDArray[np.int64]:
    found = segment.hours_of(rows) & hours
    for head in heads:
        if not len(unknown := (found == 0).nonzero()[0]):
            return rows
        found[unknown] = head.activity(segment.ids_of(rows[unknown]), segment.day, hours, first_only=True)
    return rows if len(kept := found.nonzero()[0]) == len(rows) else rows[kept]


class _DistinctCount:
    """Keeps the hashes below a threshold, which halves whenever too many are kept."""

    def __init__(self) -> None:
        self._kept = np.empty(0, np.uint64)
        self._halvings = 0
        self._digests: set[int] = set()
        self._waiting: list[NDArray[np.uint64]] = []
        self._waiting_count = 0

    def add(self, segment: Segment, rows: NDArray[np.int64]) -> int:
        """The count so far, which may leave out some of the latest."""
        # Days mostly repeat each other, and their fingerprints then need not be read.
        if (digest := hash(segment.ids_of(rows).tobytes())) not in self._digests:
            self._digests.add(digest)
            self._waiting.append(segment.fingerprints_of(rows)[:, 0])
            self._waiting_count += len(rows)
        return self.count() if self._waiting_count > _COUNTED_AT_ONCE else len(self._kept) << self._halvings

    def count(self) -> int:
        kept = np.concatenate([self._kept, *self._waiting])
        kept = np.sort(kept[kept <= self._threshold])
        self._waiting, self._waiting_count = [], 0
        kept = kept[np.append(True, kept[1:] != kept[:-1])] if len(kept) else kept
        while len(kept) > COUNTED_EXACTLY:
            self._halvings += 1
            kept = kept[kept <= self._threshold]
        self._kept = kept
        return len(kept) << self._halvings

    @property
    def _threshold(self) -> np.uint64:
        return np.uint64(2**64 - 1 >> self._halvings)
