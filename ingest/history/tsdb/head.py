"""What Prometheus would have in its head after a replay, sorted on disk so that it reads like a block.

The logs are read twice: for their series, which are numbered in the order of their keys, and for their
points. Memory holds only a few numbers for each series.
"""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, ranges_within
from promlake.common.jit import I64, Bools, MutI64, MutI64x2D, kernel
from promlake.ingest.history.span import WINDOW_MS, TimeSpan
from promlake.model.labels import METRIC_NAME

from . import records
from .binary import DamageError, ReportDamage, binary_buffers, integers_of, padded
from .chunks import CHUNKS_PER_BATCH, SAMPLES_PER_CHUNK, decode_chunks
from .head_chunks import read_head_chunks
from .keys import KeyFilter, labels_of, starts_a_series
from .log import Records, numbered_files, read_records, segments_of
from .points import Points, Tombstones, series_table
from .scratch import PAGE_SERIES, Scratch, Spill, rows_before_each_page

_NEVER_MS, _FOREVER_MS = -(2**63), 2**63 - 1
_LEFT_OUT, _UNKNOWN = -1, -2
# The rows of the times that a replay keeps for each series.
_FIRST_IN_CHUNKS, _LAST_IN_CHUNKS, _LAST_IN_LOG = range(3)


class Head:
    """Samples before `blocks_end_ms` count only if they came out of order: the others are in blocks."""

    def __init__(self, path: Path, blocks_end_ms: int, scratch: Scratch, report: ReportDamage) -> None:
        self._path, self._blocks_end_ms, self._scratch, self._report = path, blocks_end_ms, scratch, report
        # Each metric's type, help and unit.
        self.metadata: dict[str, tuple[int, bytes, bytes]] = {}
        self.spans: set[TimeSpan] = set()
        self._key_tables: list[tuple[int, tuple[int, int]]] = []
        self._metric_names: list[str] = []
        # An agent has none, and sends on whatever it logs, in any order.
        self._has_chunks = (path / "chunks_head").exists()

    def replay(self, span: TimeSpan, wanted: KeyFilter, show: Callable[[float], None]) -> None:
        """Keeps the wanted series, around the span. Calls `show` with the fraction that is done."""
        log, late_log = (segments_of(self._path / name, self._report) for name in ("wal", "wbl"))
        chunk_files = numbered_files(self._path / "chunks_head")
        steps = iter(np.linspace(0, 1, 2 * len(log) + len(late_log) + len(chunk_files) + 1)[1:].tolist())
        self._step, self._span = lambda: show(next(steps)), span

        series_count = self._read_series(log, wanted)
        self._chunks, self._points = Spill(self._scratch, series_count), Spill(self._scratch, series_count)
        seen_ms = np.full((3, series_count), _NEVER_MS)
        seen_ms[_FIRST_IN_CHUNKS] = _FOREVER_MS
        if not self._read_chunks(chunk_files, seen_ms):
            seen_ms[_LAST_IN_CHUNKS] = _NEVER_MS  # The log may still have what the chunks lost.
        for batch in self._records(log, records.POINT_TYPES | {records.METADATA} | records.UNKNOWN_TYPES):
            self._read_logged(batch, seen_ms)
            self._read_metadata(batch)
        for batch in self._records(late_log, records.POINT_TYPES | records.UNKNOWN_TYPES):
            points = self._points_in(batch)
            series = self._series_of(points.series)
            self._require_known(series, batch.segment)
            self._spill(self._points, points._replace(series=series), points.ts_ms)
        self._chunks.flush()
        self._points.flush()

    def series(self, span: TimeSpan, wanted: KeyFilter) -> Iterator[pa.Table]:
        """Series tables, in the order of their keys."""
        for first_series, place in self._key_tables:
            keys = self._scratch.table(place)["key"].combine_chunks()
            is_wanted, end_series = wanted(keys), first_series + len(keys)
            if not is_wanted.any():
                continue
            pages = first_series // PAGE_SERIES, -(-end_series // PAGE_SERIES)
            of_chunks, of_points = (spill.directories(*pages, span) for spill in (self._chunks, self._points))
            weights = rows_before_each_page(of_chunks) + rows_before_each_page(of_points) // SAMPLES_PER_CHUNK
            for first, end in ranges_within(weights, CHUNKS_PER_BATCH):
                low, high = np.clip(
                    PAGE_SERIES * (pages[0] + np.array([first, end])), first_series, end_series
                )
                chunks, logged = (
                    self._chunks.read(of_chunks, first, end),
                    self._points.read(of_points, first, end),
                )
                points = Points.joined([self._decode(chunks, span), logged])
                is_kept = (points.series >= low) & (points.series < high) & span.holds(points.ts_ms)
                is_kept &= is_wanted.take(points.series - first_series, mode="clip")
                points = points.where(is_kept & self._tombstones.spare(points.series, points.ts_ms))
                yield series_table(
                    keys[low - first_series : high - first_series],
                    points._replace(series=points.series - low),
                )

    def _decode(self, chunks: Points, span: TimeSpan) -> Points:
        chunks = chunks.where(chunks.ts_ms <= span.end_ms)
        offsets, data = binary_buffers(chunks.fields)
        folder = self._path / "chunks_head"
        return decode_chunks(
            padded(data.tobytes()), offsets[:-1], offsets[1:], chunks.series, span, folder, self._report
        )

    def _records(self, segments: list[Path], types: Collection[int]) -> Iterator[Records]:
        for segment in segments:
            yield from read_records(segment, types, segment is segments[-1], self._report)
            self._step()

    def _read_series(self, log: list[Path], wanted: KeyFilter) -> int:
        """Numbers the series, which may each have several references, and reads the tombstones."""
        tombstones = [np.empty((0, 3), np.int64)]

        def logged_series() -> Iterator[pa.Table]:
            for batch in self._records(log, (records.SERIES, records.TOMBSTONES)):
                tombstones.append(records.tombstones_in(batch, self._report))
                yield records.series_in(batch, self._report)

        # The last entry stands for every reference that is not in the log.
        refs, numbers, metrics = (
            [np.array([_FOREVER_MS])],
            [np.array([_UNKNOWN], np.int32)],
            [np.empty(0, np.int32)],
        )
        count, last_key = 0, None
        for table in self._scratch.sorted_by_key(logged_series()):
            keys = table["key"].combine_chunks()
            is_wanted, is_new = wanted(keys), starts_a_series(keys)
            is_new[0], last_key = keys[0].as_py() != last_key, keys[-1].as_py()
            is_new &= is_wanted
            refs.append(integers_of(table["ref"]).copy())
            numbers.append(np.where(is_wanted, count + np.cumsum(is_new) - 1, _LEFT_OUT).astype(np.int32))
            if len(keys := keys.take(arrow_of(np.flatnonzero(is_new)))):
                self._key_tables.append((count, self._scratch.keep(pa.Table.from_arrays([keys], ["key"]))))
                metrics.append(self._number_metrics(keys))
                count += len(keys)
        self._refs = np.concatenate(refs)
        order = self._refs.argsort()
        self._refs, self._numbers = self._refs[order], np.concatenate(numbers)[order]
        self._metrics = np.concatenate(metrics)
        self._bury(np.concatenate(tombstones))
        return count

    def _number_metrics(self, keys: pa.LargeBinaryArray) -> NDArray[np.int32]:
        column = labels_of(keys).column(METRIC_NAME)
        numbers = column.codes.astype(np.int32) + np.int32(len(self._metric_names))
        self._metric_names += [
            name.decode(errors="replace") for name in column.values.view(pa.binary()).to_pylist()
        ]
        return numbers

    def _bury(self, tombstones: NDArray[np.int64]) -> None:
        # One for all time says that a reference left the head. The same labels may come back under another.
        is_eviction = (tombstones[:, 1] == _NEVER_MS) & (tombstones[:, 2] == _FOREVER_MS)
        self._numbers[np.isin(self._refs, tombstones[is_eviction, 0])] = _LEFT_OUT
        tombstones = tombstones[~is_eviction & (tombstones[:, 2] >= self._blocks_end_ms)]
        tombstones[:, 0] = self._series_of(tombstones[:, 0])
        self._tombstones = Tombstones(tombstones)

    def _series_of(self, refs: NDArray[np.int64]) -> NDArray[np.int64]:
        places = self._refs.searchsorted(refs)
        return np.where(self._refs[places] == refs, self._numbers[places], _UNKNOWN).astype(np.int64)

    def _require_known(self, series: NDArray[np.int64], path: Path) -> None:
        if (series == _UNKNOWN).any():
            self._report(f"{path}: some samples belong to series that the log does not name")

    def _read_chunks(self, files: dict[int, Path], seen_ms: NDArray[np.int64]) -> bool:
        """Whether all were whole. The logs have whatever a crash kept from the end of the last file."""
        is_whole = not files or max(files) - min(files) + 1 == len(files)
        for number, path in files.items():
            try:
                for chunks in read_head_chunks(path):
                    series = self._series_of(chunks.refs)
                    series[~chunks.is_out_of_order & (chunks.last_ms < self._blocks_end_ms)] = _LEFT_OUT
                    # Late chunks stay in their file after their series have moved into a block.
                    self._require_known(series[~chunks.is_out_of_order], path)
                    rows = np.flatnonzero((series >= 0) & ~chunks.is_out_of_order)
                    np.minimum.at(seen_ms[_FIRST_IN_CHUNKS], series[rows], chunks.first_ms[rows])
                    np.maximum.at(seen_ms[_LAST_IN_CHUNKS], series[rows], chunks.last_ms[rows])
                    self._spill(
                        self._chunks, Points(series, chunks.first_ms, chunks.contents), chunks.last_ms
                    )
            except (DamageError, OSError) as error:
                is_whole = False
                if isinstance(error, OSError) or number != max(files):
                    self._report(
                        f"{path}: {error}. Those of its samples that the log still has were read there"
                    )
            self._step()
        return is_whole

    def _points_in(self, batch: Records) -> Points:
        types = batch.data[batch.offsets[:-1]]
        for unknown in records.UNKNOWN_TYPES.intersection(np.unique(types).tolist()):
            self._report(
                f"{batch.segment.parent}: records of type {unknown} have no documented format. If Prometheus "
                "can start, import a snapshot of it instead"
            )
        return records.points_in(batch, self._report)

    def _read_logged(self, batch: Records, seen_ms: NDArray[np.int64]) -> None:
        points = self._points_in(batch)
        series, are_exemplars = self._series_of(points.series), points.are_exemplars()
        series[(points.ts_ms < self._blocks_end_ms) & ~are_exemplars] = _LEFT_OUT
        self._require_known(series[~are_exemplars], batch.segment)
        if self._has_chunks:
            _leave_out_known(series, points.ts_ms, are_exemplars, seen_ms)
        self._spill(self._points, points._replace(series=series), points.ts_ms)

    def _read_metadata(self, batch: Records) -> None:
        rows, data = records.descriptions_in(batch, self._report)
        series = self._series_of(rows[:, 0])
        rows, metrics = rows[series >= 0][::-1], self._metrics[series[series >= 0]][::-1]
        for metric, last in zip(*np.unique(metrics, return_index=True), strict=True):
            _, kind, help_start, help_end, unit_start, unit_end = rows[last].tolist()
            texts = data[help_start:help_end].tobytes(), data[unit_start:unit_end].tobytes()
            self.metadata[self._metric_names[metric]] = (kind, *texts)

    def _spill(self, spill: Spill, points: Points, last_ms: NDArray[np.int64]) -> None:
        around = self._span.with_neighbours()
        is_kept = (points.series >= 0) & (points.ts_ms <= around.end_ms) & (last_ms >= around.start_ms)
        if not is_kept.any():
            return
        points, last_ms = points.where(is_kept), last_ms[is_kept]
        spill.add(points, int(last_ms.max()))
        # One span for each window, so that a stray time does not make years of windows to read.
        windows = points.ts_ms // WINDOW_MS
        for window in np.unique(windows):
            inside = windows == window
            self.spans.add(TimeSpan(int(points.ts_ms[inside].min()), int(last_ms[inside].max())))


@kernel
def _leave_out_known(series: MutI64, ts_ms: I64, are_exemplars: Bools, seen_ms: MutI64x2D) -> None:
    """Those in chunks, and late ones: Prometheus either refused these, or put them in the other log too."""
    for i in range(len(series)):
        one = series[i]
        if one >= 0 and not are_exemplars[i]:
            is_in_chunk = seen_ms[_FIRST_IN_CHUNKS, one] <= ts_ms[i] <= seen_ms[_LAST_IN_CHUNKS, one]
            if is_in_chunk or ts_ms[i] <= seen_ms[_LAST_IN_LOG, one]:
                series[i] = _LEFT_OUT
            seen_ms[_LAST_IN_LOG, one] = max(seen_ms[_LAST_IN_LOG, one], ts_ms[i])
