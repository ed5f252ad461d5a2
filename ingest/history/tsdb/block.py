"""A block: its description, tombstones and chunk files."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from promlake.common.arrays import arrow_of, expand_ranges, offsets_of, ranges_within
from promlake.common.jit import I64, U8, MutI64x2D, kernel
from promlake.common.words import PADDING_BYTES, as_int
from promlake.ingest.history.span import TimeSpan
from promlake.ingest.wire import read_varint

from .binary import (
    CHECKSUM_BYTES,
    DamageError,
    ReportDamage,
    ends_with_its_checksum,
    mark_intact,
    padded,
    read_ranges,
    read_signed,
)
from .chunks import CHUNKS_PER_BATCH, decode_chunks
from .index import Index
from .keys import KeyFilter
from .points import Points, Tombstones, series_table

_TOMBSTONES_HEADER = b"\x01\x30\xba\x30\x01"
_MAX_LENGTH_BYTES = 5


class Block:
    """Raises DamageError or OSError unless it can be read."""

    def __init__(self, path: Path, report: ReportDamage) -> None:
        self.path, self._report = path, report
        try:
            meta = orjson.loads((path / "meta.json").read_bytes())
            compaction = meta.get("compaction", {})
            self.span = TimeSpan(int(meta["minTime"]), int(meta["maxTime"]) - 1)
            self.parents = {parent["ulid"] for parent in compaction.get("parents") or ()}
            self.is_deletable = bool(compaction.get("deletable"))
            # The others hold only some of what the head had in their range, such as late samples.
            self.replaces_head = not compaction.get("hints")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamageError("its meta.json is damaged") from None
        self._index = Index(path / "index")
        self._read_tombstones()

    def forget(self) -> None:
        """Frees what it keeps between reads."""
        self._index.forget()

    def series(self, span: TimeSpan, wanted: KeyFilter) -> Iterator[pa.Table]:
        """Series tables, in the order of their keys."""
        try:
            yield from self._series(span.within(self.span), wanted)
        except (DamageError, OSError) as error:
            self._report(f"{self.path}: only partly read: {error}")

    def _series(self, span: TimeSpan, wanted: KeyFilter) -> Iterator[pa.Table]:
        tombstones = self._read_tombstones()
        for listed in self._index.series(span, self._report):
            chosen = np.flatnonzero(wanted(listed.keys))
            counts = np.diff(listed.chunk_offsets)[chosen]
            for first, end in ranges_within(offsets_of(counts), CHUNKS_PER_BATCH):
                rows, some_counts = chosen[first:end], counts[first:end]
                refs = listed.chunk_refs[expand_ranges(listed.chunk_offsets[rows], some_counts)]
                series, files = np.arange(len(rows)).repeat(some_counts), refs >> 32
                parts = [
                    self._read_chunks(
                        number, refs[files == number] & 0xFFFFFFFF, series[files == number], span
                    )
                    for number in np.unique(files).tolist()
                ]
                if found := [part for part in parts if part is not None]:
                    points = Points.joined(found)
                    points = points.where(tombstones.spare(listed.ids[rows][points.series], points.ts_ms))
                    yield series_table(listed.keys.take(arrow_of(rows)), points)

    def _read_chunks(self, number: int, offsets: I64, series: I64, span: TimeSpan) -> Points | None:
        path = self.path / "chunks" / f"{number + 1:06d}"
        try:
            with path.open("rb") as file:
                heads, _ = read_ranges(file, offsets, np.full(len(offsets), _MAX_LENGTH_BYTES))
                heads = heads[:-PADDING_BYTES].reshape(-1, _MAX_LENGTH_BYTES).astype(np.int64)
                widths, places = (heads < 0x80).argmax(axis=1) + 1, np.arange(_MAX_LENGTH_BYTES)
                lengths = ((heads & 0x7F) << 7 * places).sum(axis=1, where=places < widths[:, None])
                lengths += 1 + CHECKSUM_BYTES
                # A damaged length must not make a large read: a chunk ends before the next begins.
                limits = np.append(np.sort(offsets), 1 << 32)
                limits = np.minimum(
                    limits[limits.searchsorted(offsets, "right")], os.fstat(file.fileno()).st_size
                )
                lengths[offsets + widths + lengths > limits] = 0
                data, _ = read_ranges(file, offsets + widths, lengths)
        except OSError as error:
            self._report(f"{path}: {error.strerror}")
            return None
        bounds, is_intact = offsets_of(lengths), np.empty(len(offsets), np.bool_)
        starts, ends = bounds[:-1], bounds[1:] - CHECKSUM_BYTES
        mark_intact(data, starts, ends, is_intact)
        if not is_intact.all():
            self._report(f"{path}: some chunks are damaged or cut off")
        return decode_chunks(
            data, starts[is_intact], ends[is_intact], series[is_intact], span, path, self._report
        )

    def _read_tombstones(self) -> Tombstones:
        try:
            content = (self.path / "tombstones").read_bytes()
        except FileNotFoundError:
            return Tombstones(np.empty((0, 3), np.int64))
        body = content.removeprefix(_TOMBSTONES_HEADER)
        rows = np.empty((len(body) // 3 + 1, 3), np.int64)
        if (
            not ends_with_its_checksum(body)
            or (count := _read_stones(padded(body[:-CHECKSUM_BYTES]), rows)) < 0
        ):
            raise DamageError(
                "its tombstones are damaged. Without that file it is read with its deleted samples"
            )
        return Tombstones(rows[:count])


@kernel
def _read_stones(data: U8, rows: MutI64x2D) -> int:
    size = len(data) - PADDING_BYTES
    position = count = as_int(0)
    while position < size:
        rows[count, 0], position = read_varint(data, position, size)
        rows[count, 1], position = read_signed(data, position, size)
        rows[count, 2], position = read_signed(data, position, size)
        count += 1
    return count if position == size else -1
