"""Writes a generation to disk: its series to `series/`, its rows to recent files, and then drops its log.

A flush holds the index's `change_lock` throughout, so only one runs at a time, whichever thread asks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import RetryLaterError
from promlake.common.units import DAY_MS, HOUR_MS
from promlake.model.keys import Keys, unite
from promlake.model.rows import assemble
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.catalog.state import State
from promlake.storage.head.generation import Generation
from promlake.storage.head.head import HeadView
from promlake.storage.index.hours import ALL_HOURS, LIVE_BIT
from promlake.storage.index.index import SeriesIndex
from promlake.storage.index.segment import merge_segments, worth_merging
from promlake.storage.layout import PartLocation
from promlake.storage.metrics import StorageMetrics
from promlake.storage.parquet.part_writer import PartWriter
from promlake.storage.parquet.parts import Part
from promlake.storage.wal.log import remove_log

from .key_order import Marked, united_in_parts
from .writer import Writer

_BLOCK_ROWS = 256 * 1024
_UNITED_FROM_A_SEGMENT = 16 * 1024
_SMALL_SEGMENTS_ON_DISK = 6
_FEW_DAYS = 4


@dataclass(eq=False)
class Flusher:
    catalog: Catalog
    index: SeriesIndex
    writer: Writer
    state: State
    metrics: StorageMetrics
    # Called before the log's room is given back to writes.
    on_flushed: Callable[[], None] = lambda: None

    def flush_all(self) -> None:
        """Flush all that was acknowledged before this call."""
        with self.index.change_lock:
            last = self.writer.generations[-1].number
            while self.writer.generations[0].number <= last and self.flush_next():
                pass

    def flush_next(self) -> bool:
        """Flush one generation, if there is one. After a failure, a later call carries on."""
        with self.index.change_lock:
            generation = self.writer.cut()
            if generation is None:
                return False
            days = generation.days()
            unflushed = [day for day in days if day not in generation.flushed_rows]
            for day, heads in _heads_by_day(generation.view().heads, unflushed):
                generation.flushed_rows[day] = self._flush_day(generation, heads, day)
            self.catalog.save()
            self.state.save(self.writer.registrar.series.next_id)
            if (unplaced_rows := generation.rows - sum(generation.flushed_rows.values())) > 0:
                self._set_log_aside(generation, unplaced_rows)
            self.on_flushed()
            remove_log(self.catalog.layout.log, generation.log_paths)
            self.writer.release()
            self.writer.expire_series()
            for day in days:
                # A day that is over gets few new series, and long queries pay for each of its segments.
                is_over = day < self.state.clocks.newest_ts_ms // DAY_MS
                self._merge_series(day, 1 if is_over else _SMALL_SEGMENTS_ON_DISK)
            return True

    def _set_log_aside(self, generation: Generation, unplaced_rows: int) -> None:
        """For rows whose series is unknown. No later try would place them, and writes must go on."""
        heads, damage = generation.view().heads.values(), self.catalog.damage
        span_ms = (min(head.min_ts_ms for head in heads), max(head.max_ts_ms for head in heads))
        reason = f"was flushed without {unplaced_rows:,} row(s) of unknown series"
        for path in generation.log_paths:
            damage.keep_copy(path)
        damage.record(max(generation.log_paths), reason, span_ms)

    def _merge_series(self, day: int, allowed_small: int) -> None:
        while worth_merging([file.series for file in self.catalog.manifest(day).series], allowed_small):
            segments = list(self.index.of_day(day))
            chosen = [segments[i] for i in worth_merging([len(s) for s in segments], allowed_small)]
            if not chosen or self.catalog.is_short_of_space():  # A later flush can merge them.
                return
            self.index.publish(day, [merge_segments([(segment, None) for segment in chosen])], chosen)

    def _flush_day(self, generation: Generation, heads: Mapping[Table, HeadView], day: int) -> int:
        """Return how many of the generation's rows that accounts for."""
        stored = list(self.index.of_day(day))
        new = generation.new_series[day].final_segments() if day in generation.new_series else []
        new = [segment for segment in new if segment.name not in {other.name for other in stored}]
        marked: dict[Table, list[Marked]] = {table: [] for table in heads}
        for segment in [*stored, *new]:
            hours = segment.hours
            # Samples last, since their stale markers end histograms too.
            for table in sorted(heads, key=lambda table: table == Table.SAMPLES):
                found = heads[table].activity(segment.ids, day, ALL_HOURS, first_only=False)
                if found.any():
                    marked[table].append(Marked(segment, found != 0))
                    hours = _with_activity(hours, found)
            if segment in new:
                segment.set_hours(hours)
            else:
                self.index.save_hours(segment, hours)
        if new:
            self.index.publish(day, new)
        if Table.SAMPLES in heads and marked.get(Table.HISTOGRAMS):
            both = heads[Table.SAMPLES], heads[Table.HISTOGRAMS]
            keys = unite([source.keys() for source in marked[Table.HISTOGRAMS]])[0]
            self.writer.collisions.between_tables(*both, keys, day)
        with self.catalog.staging(day) as staged:
            parts, counts = [], []
            for table, head in heads.items():
                written, repeats = self._write_rows(table, head, day, marked.pop(table), staged)
                parts += written
                counts.append((table, repeats))
            self.catalog.replace_recent(day, staged, parts)
        written_rows = sum(part.rows for part in parts)
        self.metrics.written_rows.labels("flush").inc(written_rows)
        for table, repeats in counts:
            self.metrics.discarded.labels(table, "repeat").inc(repeats)
        return written_rows + sum(repeats for _, repeats in counts)

    def _write_rows(
        self, table: Table, head: HeadView, day: int, sources: Sequence[Marked], staged: Path
    ) -> tuple[list[Part], int]:
        manifest = self.catalog.manifest(day)
        writers = {
            hour: PartWriter(
                PartLocation(table, hour, _next_sequence(manifest.parts_of(table, hour))),
                staged,
                self.catalog.hot_copies,
            )
            for hour in head.hours
            if hour // 24 == day
        }
        read_rows = repeats = 0
        try:
            for block in _blocks_of(sources, head.size):
                piece = head.read(block.ids, np.arange(len(block)), day * DAY_MS, (day + 1) * DAY_MS - 1)
                rows, block_repeats = assemble([piece], len(block))
                read_rows += len(piece.ts_ms)
                repeats += block_repeats.rows
                self.writer.collisions.in_merge(table, block, block_repeats)
                for hour, writer in writers.items():
                    of_hour = rows.between(hour * HOUR_MS, (hour + 1) * HOUR_MS - 1)
                    writer.add(block, rows if len(writers) == 1 else assemble([of_hour], len(block))[0])
            parts = [part for writer in writers.values() for part in writer.finish()]
            if (written_rows := sum(part.rows for part in parts)) != read_rows - repeats:
                raise RetryLaterError(
                    f"A flush wrote {written_rows:,} rows of {table} in place of {read_rows - repeats:,}, "
                    "so the log is kept. If this lasts, report it as a bug."
                )
            return parts, repeats
        finally:
            for writer in writers.values():
                writer.abandon()


def _blocks_of(sources: Sequence[Marked], rows: int) -> Iterator[Keys]:
    """All the keys in order, so many at a time that they have about `_BLOCK_ROWS` of the rows."""
    block_series = max(_BLOCK_ROWS * sum(source.series for source in sources) // max(rows, 1), 1)
    for keys in united_in_parts(sources, _UNITED_FROM_A_SEGMENT):
        for first in range(0, len(keys), block_series):
            yield keys.take(slice(first, first + block_series))


def _heads_by_day(
    heads: Mapping[Table, HeadView], days: Sequence[int]
) -> Iterator[tuple[int, Mapping[Table, HeadView]]]:
    """Reading a series from a head walks its rows of every day, so each day of a backfill gets a copy.

    The few days that have a large share of the rows do without, which keeps the copies small.
    """
    if len(days) <= _FEW_DAYS:
        yield from ((day, heads) for day in days)
        return
    rows = {table: head.rows_by_day() for table, head in heads.items()}
    ids = {table: head.ids() for table, head in heads.items()}
    for day in days:
        of_day = {}
        for table, head in heads.items():
            if (numbers := rows[table].pop(day, None)) is not None:
                is_large = 2 * _FEW_DAYS * len(numbers) > head.size
                of_day[table] = head if is_large else head.take(numbers, ids[table][numbers])
        yield day, of_day


def _next_sequence(parts: Sequence[Part]) -> int:
    return max((part.location.sequence for part in parts), default=0) + 1


def _with_activity(hours: NDArray[np.uint32], found: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return np.where(found, (hours & ~np.uint32(LIVE_BIT)) | found, hours)
