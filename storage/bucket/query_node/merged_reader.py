"""One request's view of all the writers of a bucket.

Each writer's time is cut into slices: its open hours, which it answers for itself, and the time between
them, which is read from the bucket. Writers are grouped, an HA pair being one group and any other its own.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa

from promlake.common.lazy import lazy
from promlake.common.units import DAY_MS, HOUR_MS, MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.model.batch import MetricMetadata
from promlake.model.ha_rule import LONGEST_SPACING_MS
from promlake.model.labels import ONLY_EMPTY, sorted_dictionary
from promlake.model.matchers import Selector
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.gaps import shared
from promlake.storage.catalog.metadata import decode_metadata
from promlake.storage.head.changes import Changes
from promlake.storage.index.cardinality import SeriesCounts
from promlake.storage.read.caches import ReadCaches
from promlake.storage.read.reader import DaySeries, Reader
from promlake.storage.read.scanner import Scanner
from promlake.storage.read.stored_reader import StoreView

from .merged_cardinality import merged_cardinality
from .merged_selection import MergedSelection, WriterSeries
from .time_slices import BucketReader, TimeSlice, WriterReader
from .writer_status import WriterView
from .writers import Writers

# Late samples can open any number of hours. Beyond this many runs of them, the nearest are joined.
_MOST_OPEN_RUNS = 4


class _Writer(NamedTuple):
    view: WriterView
    time_slices: list[TimeSlice]

    def within(self, start_ms: int, end_ms: int) -> Iterator[tuple[TimeSlice, tuple[int, int]]]:
        return ((each, span_ms) for each in self.time_slices if (span_ms := each.clip(start_ms, end_ms)))


class MergedReader(Reader):
    """It asks nobody anything until it is used, and then sees all that was acknowledged before that."""

    def __init__(self, writers: Writers, caches: ReadCaches, checkpoint: Callable[[], None]) -> None:
        self._writers, self._caches = writers, caches
        self._checkpoint = checkpoint
        self._warnings: set[str] = set()
        self._accepts_partial = False
        self.change_count = writers.changes.count

    def close(self) -> None:
        """Replaced objects outlive their readers by time, so there is nothing to release."""

    @property
    def changes(self) -> Changes:
        _ = self._views  # Polling the writers brings them up to date.
        return self._writers.changes

    @property
    def warnings(self) -> list[str]:
        return sorted(self._warnings)

    @contextmanager
    def without_warnings(self) -> Iterator[None]:
        before = set(self._warnings)
        try:
            yield
        finally:
            self._warnings = before

    def accept_partial(self) -> None:
        self._accepts_partial = True

    def absent_writers(self, start_ms: int, end_ms: int) -> frozenset[str]:
        return frozenset(view.name for view in self._views if view.outage(start_ms, end_ms))

    def metadata(self) -> Mapping[str, MetricMetadata]:
        self._warnings.update(self._writers.warnings_for(self._views, now_ms(), now_ms()))
        merged: dict[str, MetricMetadata] = {}
        for view in reversed(self._views):
            if view.client is not None:
                entries = view.client.ask("metadata", Message({"span_ms": [0, 0]}), self._checkpoint)
                merged |= {name: MetricMetadata(*entry) for name, entry in entries.header["metadata"].items()}
                continue
            with suppress(FileNotFoundError):
                key = keys.metadata_key(view.name)
                merged |= decode_metadata(self._writers.objects.bucket.get(key), key)
        return merged

    def select(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> MergedSelection:
        self._note_warnings(start_ms, end_ms)
        return self._selected(selectors, start_ms, end_ms, limit)

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        days = {day for view in self._views for day in (*view.days, *(h // 24 for h in view.open_hours))}
        return sorted(day for day in days if start_ms // DAY_MS <= day <= end_ms // DAY_MS)

    def select_in_day(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> DaySeries:
        """A series takes the lowest id that any writer has for it on that date, in whichever hour."""
        selection = whole_day = self.select(selectors, start_ms, end_ms)
        if len(selection):
            day_ms = start_ms // DAY_MS * DAY_MS
            if (start_ms, end_ms) != (day_ms, day_ms + DAY_MS - 1):
                whole_day = self._selected(selectors, day_ms, day_ms + DAY_MS - 1).only(
                    selection.fingerprints
                )
            if len(self._groups) < len(self._views):
                # A pair's samples may have twins just outside the range.
                wide_ms = (start_ms - LONGEST_SPACING_MS, end_ms + LONGEST_SPACING_MS)
                selection = self._selected(selectors, *wide_ms).only(selection.fingerprints)
        has_deletes = any(each.overlaps(start_ms, end_ms) for view in self._views for each in view.tombstones)
        return DaySeries(selection, whole_day.lowest_ids(), has_deletes)

    def count_series(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, stop_after: int | None = None
    ) -> int:
        """An estimate: a writer's time slices, and a pair's writers, are taken to have the same series."""
        count = 0
        for group in self._groups_for(start_ms, end_ms):
            found = (pair for writer in group for pair in writer.within(start_ms, end_ms))
            counts = (each.reader.count_series(selectors, *span_ms, stop_after) for each, span_ms in found)
            count += max(counts, default=0)
            if stop_after is not None and count > stop_after:
                break
        return count

    def writers_with(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[WriterView]:
        def has_any(writer: _Writer) -> bool:
            found = writer.within(start_ms, end_ms)
            return any(each.reader.count_series(selectors, *span_ms, 0) for each, span_ms in found)

        return [writer.view for group in self._groups for writer in group if has_any(writer)]

    def count_index_rows(self, start_ms: int, end_ms: int) -> int:
        """Of what is published."""
        first, last = start_ms // DAY_MS, end_ms // DAY_MS
        manifests = (view.manifest(day) for view in self._views for day in view.days if first <= day <= last)
        return sum(file.series for manifest in manifests for file in manifest.series)

    def label_names(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> list[str]:
        found = self._time_slices(start_ms, end_ms)
        return sorted({name for each, span in found for name in each.reader.label_names(selectors, *span)})

    def label_values(
        self, name: str, selectors: Sequence[Selector], start_ms: int, end_ms: int
    ) -> pa.StringArray:
        found = self._time_slices(start_ms, end_ms)
        values = [each.reader.label_values(name, selectors, *span_ms) for each, span_ms in found]
        return sorted_dictionary(pa.concat_arrays([ONLY_EMPTY, *values]))[1][1:]

    def cardinality(self, start_ms: int, end_ms: int, selectors: Sequence[Selector] = ()) -> SeriesCounts:
        """Like a store, of the day with the most series. A pair counts with its writer that has more."""
        groups = self._groups_for(start_ms, end_ms)
        candidates = [
            [fullest for group in groups if (fullest := _fullest(group, selectors, *span_ms))]
            for day in reversed(self.days(start_ms, end_ms))
            for span_ms in shared([(day * DAY_MS, (day + 1) * DAY_MS - 1)], [(start_ms, end_ms)])
        ]
        chosen = max(candidates, key=lambda counted: sum(count for count, _ in counted), default=[])
        return merged_cardinality([time_slice for _, time_slice in chosen], selectors, self._warnings.add)

    def _selected(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> MergedSelection:
        """It notes no warnings."""

        def share_of(writer: _Writer) -> WriterSeries:
            found = [
                (time_slice, time_slice.reader.find(selectors, *span_ms, limit))
                for time_slice, span_ms in writer.within(start_ms, end_ms)
            ]
            view, found = writer.view, [pair for pair in found if len(pair[1].keys)]
            # A read of open hours must work while the bucket is away.
            files = view.files if any(each.may_use_rollups for _, each in found) else view.files.emptied()
            scanner = Scanner(files, self._caches, (), self._checkpoint)
            return WriterSeries(found, view.tombstones, scanner, view.open_hours if view.client else ())

        groups = [list(map(share_of, group)) for group in self._groups]
        return MergedSelection(groups, (start_ms, end_ms), self._note_demand, limit)

    def _note_demand(self, metrics: Iterable[str], start_ms: int) -> None:
        """Nobody waits for the answers: the next such query asks again."""
        message = Message({"metrics": list(metrics), "span_ms": [start_ms, start_ms]})
        for view in self._views:
            if view.client is not None:
                view.client.start("want_rollups", message)

    def _time_slices(self, start_ms: int, end_ms: int) -> list[tuple[TimeSlice, tuple[int, int]]]:
        writers = (writer for group in self._groups_for(start_ms, end_ms) for writer in group)
        return [pair for writer in writers for pair in writer.within(start_ms, end_ms)]

    def _groups_for(self, start_ms: int, end_ms: int) -> list[list[_Writer]]:
        self._note_warnings(start_ms, end_ms)
        return self._groups

    def _note_warnings(self, start_ms: int, end_ms: int) -> None:
        self._warnings.update(
            self._writers.warnings_for(self._views, start_ms, end_ms, accepts_partial=self._accepts_partial)
        )

    @lazy
    def _views(self) -> list[WriterView]:
        return self._writers.poll(self._checkpoint)

    @lazy
    def _groups(self) -> list[list[_Writer]]:
        groups: dict[tuple[bool, str], list[_Writer]] = {}
        for view in self._views:
            groups.setdefault(view.pairing, []).append(_Writer(view, self._time_slices_of(view)))
        return list(groups.values())

    def _time_slices_of(self, view: WriterView) -> list[TimeSlice]:
        """Those in the bucket come first. A writer answers for the whole of an open hour."""
        opened = _runs(view.open_hours) if view.client is not None else []
        time_slices = []
        if view.days:
            scanner = Scanner(view.files, self._caches, (), self._checkpoint)
            bucket = BucketReader(StoreView(scanner, view.files.segments), self._writers.changes, 0)
            edges_ms = [MIN_TIME_MS, *(hour * HOUR_MS for run in opened for hour in run), MAX_TIME_MS]
            first_ms, last_ms = min(view.days) * DAY_MS, (max(view.days) + 1) * DAY_MS - 1
            for start_ms, end_ms in zip(edges_ms[::2], edges_ms[1::2], strict=True):
                time_slices.append(TimeSlice(bucket, max(start_ms, first_ms), min(end_ms - 1, last_ms)))
        if view.client is not None:
            writer = WriterReader(view.client, self._checkpoint, self._warnings, view.gaps)
            time_slices += [TimeSlice(writer, first * HOUR_MS, end * HOUR_MS - 1) for first, end in opened]
        return time_slices


def _fullest(
    group: Sequence[_Writer], selectors: Sequence[Selector], start_ms: int, end_ms: int
) -> tuple[int, TimeSlice] | None:
    """The most series that one writer of the group has in the range, and that range as a single slice."""
    counted = []
    for writer in group:
        if found := list(writer.within(start_ms, end_ms)):
            # If any hour is open this is the writer itself, which can answer for its uploaded hours too.
            reader = found[-1][0].reader
            count = reader.count_series(selectors, start_ms, end_ms)
            counted.append((count, TimeSlice(reader, start_ms, end_ms)))
    return max(counted, key=lambda pair: pair[0], default=None)


def _runs(hours: Sequence[int]) -> list[tuple[int, int]]:
    """Ranges, without their ends, that cover the sorted hours."""
    gaps = sorted(
        (i for i in range(1, len(hours)) if hours[i] > hours[i - 1] + 1),
        key=lambda i: hours[i - 1] - hours[i],
    )
    cuts = [0, *sorted(gaps[: _MOST_OPEN_RUNS - 1]), len(hours)]
    return [(hours[first], hours[end - 1] + 1) for first, end in itertools.pairwise(cuts) if first < end]
