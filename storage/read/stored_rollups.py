"""Which of one store's rollups stand for the samples of some series, and their rows."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import ExecutionError
from promlake.common.lazy import lazy
from promlake.common.units import DAY_MS, HOUR_MS, MIB, date_of
from promlake.model.keys import Keys
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.model.tables import Table
from promlake.storage.catalog.rollup_listing import ExpiryRule, RollupRun, hours_in, mask_of
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.index.hours import hour_bits
from promlake.storage.parquet.parts import Footer, Part
from promlake.storage.rollups.reading import OVERLAP_COLUMNS, RollupGroup, RollupPiece, without_overlaps

from .lives import Lives
from .scanner import Scanner
from .series_keys import SeriesKeys

# Past this, a read frees each row group that it has finished. Fresh memory costs more than decoding does.
_CACHED_BYTES = 16 * MIB

NO_HOURS = np.empty(0, np.int64)
Marks = NDArray[np.bool_]
# The key positions that fall into each row group of a file. None if the file is damaged.
_Found = list[tuple[RollupGroup, int, int]] | None
# A file's name, a row group and its columns.
_GroupKey = tuple[str, int, tuple[str, ...]]


class Span(NamedTuple):
    """Times that are read at one width."""

    width_ms: int
    start_ms: int
    end_ms: int


class Unproved(NamedTuple):
    """In this span, the samples of these series must be read."""

    targets: NDArray[np.int64]
    start_ms: int
    end_ms: int


class _Stretch(NamedTuple):
    """Consecutive hours of a run. It stands for the `trusted` series, and is all there is of the `expired`.

    Rows of the `erased` wait to be deleted.
    """

    run: RollupRun
    start_ms: int
    end_ms: int
    trusted: Marks
    expired: Marks
    erased: Marks

    @property
    def hours(self) -> int:
        return (2 << self.end_ms // HOUR_MS % 24) - (1 << self.start_ms // HOUR_MS % 24)

    @property
    def is_of_use(self) -> bool:
        return bool(2 * np.count_nonzero(self.trusted) > len(self.trusted) or self.expired.any())


@dataclass(eq=False)
class StoredRollups:
    """`_erased` has each pending tombstone, with its series. Any thread may read.

    In `_open_hours`, the store's writer may have samples that the scanner lacks.
    """

    _scanner: Scanner
    _labels: LabelTable
    _keys: SeriesKeys
    _erased: Sequence[tuple[Tombstone, Marks]]
    _find_lives: Callable[[], Lives]
    _open_hours: Collection[int] = ()

    def __post_init__(self) -> None:
        self._rule_marks: dict[ExpiryRule, Marks] = {}
        self._days: dict[tuple[int, str | None, int], list[_Stretch]] = {}
        self._reads = itertools.count()
        self._lock, self._keys_left, self._finished_bytes = threading.Lock(), dict[_GroupKey, int](), 0

    @lazy
    def lives(self) -> Lives:
        return self._find_lives()

    @lazy
    def metrics(self) -> list[str]:
        return [name for name in self._keys.keys.metrics.compact().values.to_pylist() if name]

    def hours(self, width_ms: int, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        """Those in which rollups stand for most of the series of every metric, or must."""

        def mask_in(day: int) -> int:
            common = -1
            for metric in self._metrics_of(width_ms):
                common &= sum(each.hours for each in self._stretches(width_ms, metric, day) if each.is_of_use)
                if not common:
                    break
            return common

        return self._hours_within(start_ms, end_ms, mask_in)

    def busy_hours(self, start_ms: int, end_ms: int) -> NDArray[np.int64]:
        """Those in which the store has samples of any series, or has had."""

        def mask_in(day: int) -> int:
            manifest = self._scanner.manifest(day)
            stored = mask_of(hour for table, hour in manifest.parts if table is Table.SAMPLES)
            return stored | manifest.rollups.expired_hours | self._unflushed_hours(day)

        opened = [hour for hour in self._open_hours if start_ms // HOUR_MS <= hour <= end_ms // HOUR_MS]
        return np.union1d(self._hours_within(start_ms, end_ms, mask_in), np.array(opened, np.int64))

    def expiries(self, start_ms: int, end_ms: int) -> list[tuple[Marks, list[int]]]:
        """Series, and hours of the range's days in which only their rollups are left."""
        found: dict[ExpiryRule, list[int]] = {}
        for day in self._scanner.days(start_ms, end_ms):
            listing = self._scanner.manifest(day).rollups
            for rule, hours, _ in listing.expiries:
                held = sum(run.hours for run in listing.of(HOUR_MS))
                found.setdefault(rule, []).extend(day * 24 + hour for hour in hours_in(hours & held))
        return [(self._marks(rule), hours) for rule, hours in found.items()]

    def expired_hours(self, start_ms: int, end_ms: int, rows: NDArray[np.int64] | None) -> NDArray[np.int64]:
        found: set[int] = set()
        for marks, hours in self.expiries(start_ms, end_ms):
            if len(marked := np.flatnonzero(marks) if rows is None else rows[marks[rows]]):
                first = max(int(self.lives.first_hours[marked].min()), start_ms // HOUR_MS)
                last = min(int(self.lives.last_hours[marked].max()), end_ms // HOUR_MS)
                found.update(hour for hour in hours if first <= hour <= last)
        return np.array(sorted(found), np.int64) if found else NO_HOURS

    def pieces(
        self, rows: NDArray[np.int64], span: Span, names: tuple[str, ...]
    ) -> list[RollupPiece | Unproved]:
        """Nothing is said of the times outside `hours`."""
        width_ms, start_ms, end_ms = span
        keys, targets = self._keys.of(rows)
        stretches = [
            each._replace(start_ms=max(each.start_ms, start_ms), end_ms=min(each.end_ms, end_ms))
            for day in self._scanner.days(start_ms, end_ms)
            for metric in self._metrics_of(width_ms)
            for each in self._stretches(width_ms, metric, day)
            if each.start_ms <= end_ms and start_ms <= each.end_ms
        ]
        found = self._load({file.name: file for each in stretches for file in each.run.files}, keys, names)
        return [
            piece for each in stretches for piece in self._pieces_of(each, found, rows, keys, targets, names)
        ]

    def _hours_within(self, start_ms: int, end_ms: int, mask_in: Callable[[int], int]) -> NDArray[np.int64]:
        days = np.array(self._scanner.days(start_ms, end_ms), np.int64)
        masks, within = np.array([mask_in(day) for day in days.tolist()], np.int64), np.arange(24)
        hours = (days[:, None] * 24 + within)[masks[:, None] >> within & 1 > 0]
        return hours[(start_ms // HOUR_MS <= hours) & (hours <= end_ms // HOUR_MS)]

    def _unflushed_hours(self, day: int) -> int:
        hours = mask_of(hour for hour in self._open_hours if hour // 24 == day)
        for head in self._scanner.heads(Table.SAMPLES, day * DAY_MS, (day + 1) * DAY_MS - 1):
            hours |= head.hours_in(day)
        return hours

    def _metrics_of(self, width_ms: int) -> Sequence[str | None]:
        return [None] if width_ms == HOUR_MS else self.metrics

    def _load(self, files: Mapping[str, Part], keys: Keys, names: tuple[str, ...]) -> dict[str, _Found]:
        # Neighbouring series share row groups. Threads that start at opposite ends need not take turns.
        ordered = list(files.values())[:: -1 if next(self._reads) % 2 else 1]
        found: dict[str, _Found] = {}
        places: list[tuple[Part, Footer, int, int, int]] = []
        for file, footer in self._scanner.footers(ordered, keys):
            found[file.name] = None if footer is None else []
            if footer is not None:
                places += ((file, footer, *place) for place in footer.groups_holding(keys))
        for (file, footer, group, first, end), decoded in self._scanner.rollup_groups(places, names):
            if decoded is not None:
                self._note_read((file.name, group, names), footer, end - first, decoded.size_bytes)
            groups = found[file.name]
            found[file.name] = None if groups is None or decoded is None else [*groups, (decoded, first, end)]
        return found

    def _note_read(self, place: _GroupKey, footer: Footer, key_count: int, size_bytes: int) -> None:
        """A large read takes a row group out of the cache once it has read all its selected keys."""
        keys, group = self._keys.keys, place[1]
        with self._lock:
            if place not in self._keys_left:
                first, last = footer.first_keys[group], footer.last_keys[group]
                self._keys_left[place] = keys.count_through(last) - keys.count_before(first)
            self._keys_left[place] -= key_count
            if self._keys_left[place] <= 0:
                del self._keys_left[place]
                self._finished_bytes += size_bytes
                if self._finished_bytes > _CACHED_BYTES:
                    self._scanner.caches.rollup_groups.discard(place)

    def _pieces_of(
        self,
        stretch: _Stretch,
        found: dict[str, _Found],
        rows: NDArray[np.int64],
        keys: Keys,
        targets: NDArray[np.int64],
        names: tuple[str, ...],
    ) -> Iterator[RollupPiece | Unproved]:
        run, start_ms, end_ms, trusted, expired, erased = stretch
        of_files = [found.get(file.name, []) for file in run.files]
        pieces = _picked(stretch, of_files, keys, targets)
        is_proved = (expired if None in of_files else trusted)[rows]
        if expired is not self._nobody and None not in of_files:
            self._require_floats(stretch, of_files, rows, keys, targets)
        if self._keys.has_repeats and pieces:
            # Under two ids at once, a series' samples may repeat or interleave.
            filled = np.concatenate([piece.targets[piece.starts < piece.ends] for piece in pieces])
            is_proved &= np.bincount(filled, minlength=len(rows)) <= 1
        if erased is self._nobody and is_proved.all():
            yield from pieces
            return
        is_shown = is_proved & ~erased[rows]
        for piece in pieces:
            yield piece._replace(ends=np.where(is_shown[piece.targets], piece.ends, piece.starts))
        if (is_past_proof := ~is_proved & expired[rows]).any():
            yield from self._fullest(stretch, rows, np.flatnonzero(is_past_proof & ~erased[rows]), names)
            is_proved |= is_past_proof
        if run.metric is not None:
            metrics = self._labels.column(METRIC_NAME)
            is_proved |= metrics.codes[rows] != metrics.values.index(run.metric).as_py()
        if not is_proved.all():
            yield Unproved(np.flatnonzero(~is_proved), start_ms, end_ms)

    def _fullest(
        self, stretch: _Stretch, rows: NDArray[np.int64], positions: NDArray[np.int64], names: tuple[str, ...]
    ) -> list[RollupPiece]:
        """Of series with two ids at once, whose samples have expired."""
        keys, targets = self._keys.of(rows[positions])
        files, names = {file.name: file for file in stretch.run.files}, (*names, *OVERLAP_COLUMNS)
        found = self._load(files, keys, tuple(dict.fromkeys(names))) if len(keys) else {}
        pieces = _picked(stretch, [found.get(name) for name in files], keys, targets)
        return [without_overlaps(pieces, positions)] if pieces else []

    def _require_floats(
        self,
        stretch: _Stretch,
        of_files: Sequence[_Found],
        rows: NDArray[np.int64],
        keys: Keys,
        targets: NDArray[np.int64],
    ) -> None:
        """A series that the index has in an expired hour, and the rollups lack, had native histograms."""
        day, births = stretch.start_ms // DAY_MS, self.lives.first_hours[rows]
        is_lost = (stretch.expired & ~stretch.erased)[rows] & (births <= stretch.end_ms // HOUR_MS)
        is_lost &= (births // 24 == day) & (stretch.run.hours >> births % 24 & 1 > 0)
        if is_lost.any():
            for group, first, end in itertools.chain.from_iterable(filter(None, of_files)):
                is_lost[targets[first:end][group.holds(keys.ids[first:end])]] = False
        if is_lost.any():
            metric = keys[int(np.argmax(is_lost[targets]))][0]
            raise ExecutionError(
                f"Only hourly rollups are kept of {date_of(day)}, and they lack the native histograms of "
                f"{metric}. Leave that metric out, or read only later times."
            )

    def _stretches(self, width_ms: int, metric: str | None, day: int) -> list[_Stretch]:
        if (width_ms, metric, day) not in self._days:
            self._days[width_ms, metric, day] = list(self._find_stretches(width_ms, metric, day))
        return self._days[width_ms, metric, day]

    def _find_stretches(self, width_ms: int, metric: str | None, day: int) -> Iterator[_Stretch]:
        manifest = self._scanner.manifest(day)
        if not (runs := manifest.rollups.of(width_ms, metric)):
            return
        valid = sum(hours for _, hours in manifest.valid_rollups(width_ms, metric))
        valid &= ~self._unflushed_hours(day)
        expiries = [(hours, self._marks(rule)) for rule, hours, _ in manifest.rollups.expiries]
        erasures = [(hour_bits(day, each.start_ms, each.end_ms), marks) for each, marks in self._erased]
        masks = [valid, *(run.hours for run in runs), *(hours for hours, _ in (*expiries, *erasures))]
        for first, end in _alike_hours(masks):
            run = next((run for run in runs if run.hours >> first & 1), None)
            expired, erased = (
                self._any_of([marks for hours, marks in each if hours >> first & 1])
                for each in (expiries, erasures)
            )
            is_valid = valid >> first & 1
            if run is None or (not is_valid and expired is self._nobody) or (metric and expired.any()):
                continue
            trusted = (
                expired if not is_valid else self._everybody if erased is self._nobody else expired | ~erased
            )
            start_ms, end_ms = day * DAY_MS + first * HOUR_MS, day * DAY_MS + end * HOUR_MS - 1
            yield _Stretch(run, start_ms, end_ms, trusted, expired, erased)

    def _marks(self, rule: ExpiryRule) -> Marks:
        if rule not in self._rule_marks:
            self._rule_marks[rule] = rule.marks(self._labels)
        return self._rule_marks[rule]

    def _any_of(self, marks: list[Marks]) -> Marks:
        """Most days share their marks, so that years of them take no memory."""
        return np.logical_or.reduce(marks) if len(marks) > 1 else marks[0] if marks else self._nobody

    @lazy
    def _nobody(self) -> Marks:
        return np.zeros(self._labels.size, np.bool_)

    @lazy
    def _everybody(self) -> Marks:
        return ~self._nobody


def _picked(
    stretch: _Stretch, of_files: Sequence[_Found], keys: Keys, targets: NDArray[np.int64]
) -> list[RollupPiece]:
    return [
        group.pick(keys.ids[first:end], targets[first:end], stretch.start_ms, stretch.end_ms)
        for groups in of_files
        for group, first, end in groups or ()
    ]


def _alike_hours(masks: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and end hour of each part of a day in which no mask changes."""
    edges = 1
    for mask in masks:
        edges |= mask ^ mask << 1
    return itertools.pairwise([*hours_in(edges), 24])
