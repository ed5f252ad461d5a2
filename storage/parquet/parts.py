"""Parts: immutable Parquet files of one table's rows in one hour, and how they are read."""

from __future__ import annotations

import bisect
import io
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import numpy_of
from promlake.common.cache_hints import will_read
from promlake.common.errors import DamagedFileError
from promlake.common.jit import I64, Int, MutI64, helper, kernel
from promlake.common.units import MIB
from promlake.common.words import borrowed
from promlake.model.keys import Key, Keys
from promlake.model.labels import LabelColumn
from promlake.model.rows import SERIES_AHEAD, Assembled, Piece, first_at_least
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.hot.copies import HotCopy
from promlake.storage.layout import PartLocation

from .columns import reporting_damage, value_cells
from .footers import chunk_span, fetch_footer, parse_footer, read_footer
from .sample_pages import decode_cells, decode_integers

FOOTER_KEY = "promlake"
FOOTER_VERSION = 1
# Pages and footers have checksums of their own, page headers have none. Small files are checked whole.
CHECKED_WHOLE_BYTES = MIB // 4
_FOOTER_BYTES_A_GROUP = 4096  # As Arrow holds it in memory.
# A stored footer has 500 to 600 bytes for each full row group of samples.
_ROWS_A_FOOTER_BYTE, _LEAST_FOOTER_GUESS_BYTES = 160, 2048
_LISTED_KEYS = 512
ADDRESSES = struct.Struct("7q")


class RangedFile(Protocol):
    """A file in a bucket, where each read is a request."""

    def read_range(self, start: int, end: int) -> bytes: ...


PartFile = Path | RangedFile


@dataclass(frozen=True, slots=True)
class Part:
    """A manifest entry. A part found on disk after a crash has no `checksum` of the whole file."""

    location: PartLocation
    name: str
    rows: int
    size_bytes: int
    min_ts_ms: int
    max_ts_ms: int
    first_key: Key
    last_key: Key
    footer_checksum: int
    checksum: int | None
    hot_copy: HotCopy | None = field(default=None, compare=False, repr=False, kw_only=True)

    @classmethod
    def of_file(cls, location: PartLocation, path: Path, checksum: int | None = None) -> Part:
        raw, size_bytes = read_footer(path)
        footer = Footer.parse(raw, path)
        return cls(
            location,
            path.name,
            sum(footer.row_counts),
            size_bytes,
            footer.min_ts_ms,
            footer.max_ts_ms,
            footer.first_keys[0],
            footer.last_keys[-1],
            zlib.crc32(raw),
            checksum,
        )

    def might_contain(self, start_ms: int, end_ms: int) -> bool:
        return self.min_ts_ms <= end_ms and start_ms <= self.max_ts_ms


@dataclass(frozen=True, slots=True)
class Footer:
    """Parquet's metadata, and the key range of each row group. No series spans two groups."""

    metadata: pq.FileMetaData
    first_keys: list[Key]
    last_keys: list[Key]
    series_counts: list[int]
    row_counts: list[int]
    min_ts_ms: int
    max_ts_ms: int

    @classmethod
    def parse(cls, raw: bytes, path: PartFile) -> Footer:
        with reporting_damage(path):
            metadata = parse_footer(raw)
            ours = orjson.loads(metadata.metadata[FOOTER_KEY.encode()])
            durable.require_known_version(path, ours["version"], FOOTER_VERSION)
            groups = ours["groups"]
            return cls(
                metadata,
                [(group[0], group[1]) for group in groups],
                [(group[2], group[3]) for group in groups],
                [group[4] for group in groups],
                [group[5] for group in groups],
                ours["min_ts"],
                ours["max_ts"],
            )

    @classmethod
    def read(cls, part: Part, path: PartFile) -> Footer:
        if not isinstance(path, Path):
            guess_bytes = part.rows // _ROWS_A_FOOTER_BYTE + _LEAST_FOOTER_GUESS_BYTES
            raw, intact = fetch_footer(path.read_range, part.size_bytes, path, guess_bytes), True
        elif part.size_bytes <= CHECKED_WHOLE_BYTES:
            content = read_range(path, 0, part.size_bytes + 1)
            raw = fetch_footer(lambda start, end: content[start:end], len(content), path)
            intact = len(content) == part.size_bytes and part.checksum in (None, zlib.crc32(content))
        else:
            raw, size_bytes = read_footer(path)
            intact = size_bytes == part.size_bytes
        if not intact or zlib.crc32(raw) != part.footer_checksum:
            raise DamagedFileError(f"{path} fails its checksum")
        return cls.parse(raw, path)

    @property
    def size_bytes(self) -> int:
        return _FOOTER_BYTES_A_GROUP * (len(self.row_counts) + 1)

    def groups_holding(self, keys: Keys) -> list[tuple[int, int, int]]:
        """Each row group whose key range holds some of the keys, with the first and end position of those."""
        (first_key, last_key), count = keys.span, len(keys.ids)
        group = bisect.bisect_left(self.last_keys, last_key)
        if group < len(self.last_keys) and self.first_keys[group] <= first_key:
            return [(group, 0, count)]
        if count > _LISTED_KEYS and first_key[0] == last_key[0]:
            return self._groups_holding_many(keys.ids, first_key, last_key)
        listed = keys.listed if count <= _LISTED_KEYS else None
        found, position = [], 0
        while position < count:
            group = bisect.bisect_left(self.last_keys, (listed or keys)[position])
            if group == len(self.last_keys):
                break
            low, high = self.first_keys[group], self.last_keys[group]
            if listed:
                first, position = bisect.bisect_left(listed, low), bisect.bisect_right(listed, high)
            else:
                first, position = keys.count_before(low), keys.count_through(high)
            if first < position:
                found.append((group, first, position))
        return found

    def _groups_holding_many(
        self, ids: NDArray[np.int64], first_key: Key, last_key: Key
    ) -> list[tuple[int, int, int]]:
        """Of one metric."""
        low, high = bisect.bisect_left(self.last_keys, first_key), bisect.bisect(self.first_keys, last_key)
        firsts = ids.searchsorted([max(key, first_key)[1] for key in self.first_keys[low:high]]).tolist()
        ends = ids.searchsorted([min(key, last_key)[1] + 1 for key in self.last_keys[low:high]]).tolist()
        return [place for place in zip(range(low, high), firsts, ends, strict=True) if place[1] < place[2]]


class RowGroup(NamedTuple):
    """A decoded row group. Its series are listed by rising id, whatever their order in `ts_ms`.

    For kernels, `addresses` has its numbers of series and of rows, then where each of its arrays lies.
    """

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    ts_ms: NDArray[np.int64]
    cells: NDArray[np.int64]
    payload: pa.RecordBatch | None
    addresses: bytes = b""

    @classmethod
    def read(cls, part: Part, path: PartFile, footer: Footer, group: int) -> RowGroup:
        decoded = _decode_samples(part, path, footer, group) if part.location.table == Table.SAMPLES else None
        ids, rows = decoded or _read_with_arrow(part, path, footer, group)
        order = np.argsort(ids, kind="stable")
        arrays = ids[order], rows.offsets[order], rows.offsets[order + 1], rows.ts_ms, rows.cells
        addresses = ADDRESSES.pack(len(ids), len(rows.ts_ms), *(array.ctypes.data for array in arrays))
        return cls(*arrays, rows.payload, addresses)

    @property
    def size_bytes(self) -> int:
        payload_bytes = 0 if self.payload is None else self.payload.nbytes
        return 24 * len(self.ids) + 16 * len(self.ts_ms) + payload_bytes + 1024

    def pick(
        self, ids: NDArray[np.int64], targets: NDArray[np.int64], start_ms: int, end_ms: int
    ) -> tuple[Piece, int]:
        """The rows of these ids in a time range, and how many they are."""
        starts, ends = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
        count = _find_rows(self.ids, self.starts, self.ends, self.ts_ms, ids, start_ms, end_ms, starts, ends)
        return Piece(targets, starts, ends, self.ts_ms, self.cells, self.payload), count


def read_keyed(part: Part, path: PartFile, footer: Footer, group: int) -> tuple[Keys, Assembled]:
    """A row group in file order, with its metrics, for merging."""
    metric = footer.first_keys[group][0]
    is_simple = part.location.table == Table.SAMPLES and metric == footer.last_keys[group][0]
    if is_simple and (decoded := _decode_samples(part, path, footer, group)):
        ids, rows = decoded
        return Keys(LabelColumn(np.ones(len(ids), np.int32), pa.array(["", metric], pa.string())), ids), rows
    table = part.location.table
    keys, offsets, columns = read_keyed_columns(part, path, footer, group, PAYLOADS[table].names)
    return keys, _as_rows(table, offsets, columns)


def read_keyed_columns(
    part: Part, path: PartFile, footer: Footer, group: int, names: Sequence[str]
) -> tuple[Keys, NDArray[np.int64], dict[str, pa.Array]]:
    """A row group's keys, the offsets of their rows, and `ts` with the named columns."""
    columns = read_columns(part, path, footer, group, ["metric", "series_id", "ts", *names])
    ids, offsets = series_of(path, footer, group, numpy_of(columns["series_id"], np.int64))
    metrics = LabelColumn.from_strings(columns["metric"].dictionary)
    codes = numpy_of(columns["metric"].indices, np.int32)[offsets[:-1]]
    return Keys(metrics.take(codes), ids), offsets, columns


def runs_of(parts: Sequence[Part]) -> list[list[Part]]:
    """Group the parts that one flush or merge wrote, which follow each other in key order."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and runs[-1][-1].location == part.location and runs[-1][-1].last_key < part.first_key:
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def read_sample_chunks(
    part: Part, path: PartFile, footer: Footer, group: int
) -> list[tuple[int, memoryview]] | None:
    """Where the ids, the times and the values start, and their bytes. None if the footer is implausible."""
    with reporting_damage(path):
        metadata = footer.metadata.row_group(group)
        spans = [chunk_span(metadata.column(number)) for number in (1, 2, 3)]
    first, last = spans[0][0], spans[-1][1]
    if not 0 < first < last < part.size_bytes or footer.row_counts[group] != metadata.num_rows:
        return None
    content = memoryview(read_range(path, first, last))
    return [(start, content[start - first : end - first]) for start, end in spans]


def _decode_samples(
    part: Part, path: PartFile, footer: Footer, group: int
) -> tuple[NDArray[np.int64], Assembled] | None:
    """None if the row group is unusual or damaged, and so needs Arrow's reader."""
    if (found := read_sample_chunks(part, path, footer, group)) is None:
        return None
    (_, id_page), (_, ts_page), (_, value_page) = found
    rows = footer.row_counts[group]
    row_ids = decode_integers(id_page, rows)
    if row_ids is None:
        return None
    ids, offsets = series_of(path, footer, group, row_ids)
    del row_ids  # Its memory, still in the processor's cache, can take the next column.
    ts_ms, cells = decode_integers(ts_page, rows), decode_cells(value_page, rows)
    return None if ts_ms is None or cells is None else (ids, Assembled(offsets, ts_ms, cells, None))


def read_columns(
    part: Part, path: PartFile, footer: Footer, group: int, names: list[str]
) -> dict[str, pa.Array]:
    """By Arrow's reader."""
    fetched = None if isinstance(path, Path) else _fetch_group(part, path, footer, group)
    with reporting_damage(path), fetched or pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(
            source,
            metadata=footer.metadata,
            read_dictionary=["metric"] if "metric" in names else None,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        table = file.read_row_group(group, names, use_threads=False)
        # Kernels check no bounds, so nothing reaches them that differs from the checksummed footer.
        if any(len(column) != footer.row_counts[group] for column in table.columns):
            raise DamagedFileError(f"{path} disagrees with its footer")
        return {
            name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for name, column in zip(table.column_names, table.columns, strict=True)
        }


def read_range(path: PartFile, start: int, end: int) -> bytes:
    if not isinstance(path, Path):
        return path.read_range(start, end)
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), end - start, start)


def _fetch_group(part: Part, file: RangedFile, footer: Footer, group: int) -> pa.PythonFile:
    """A stand-in for the whole file, in which only this row group can be read."""
    metadata = footer.metadata.row_group(group)
    start, end = chunk_span(metadata.column(0))[0], chunk_span(metadata.column(metadata.num_columns - 1))[1]
    return pa.PythonFile(_Excerpt(file.read_range(start, end), start, part.size_bytes), "r")


class _Excerpt(io.BytesIO):
    def __init__(self, content: bytes, start: int, size_bytes: int) -> None:
        super().__init__(content)
        self._start, self._size_bytes = start, size_bytes

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        position += self._size_bytes if whence == io.SEEK_END else 0
        return super().seek(max(position - self._start, 0)) + self._start

    def tell(self) -> int:
        return super().tell() + self._start


def _read_with_arrow(
    part: Part, path: PartFile, footer: Footer, group: int
) -> tuple[NDArray[np.int64], Assembled]:
    table = part.location.table
    columns = read_columns(part, path, footer, group, ["series_id", "ts", *PAYLOADS[table].names])
    ids, offsets = series_of(path, footer, group, numpy_of(columns["series_id"], np.int64))
    return ids, _as_rows(table, offsets, columns)


def _as_rows(table: Table, offsets: NDArray[np.int64], columns: dict[str, pa.Array]) -> Assembled:
    ts_ms = numpy_of(columns["ts"], np.int64)
    if table == Table.SAMPLES:
        return Assembled(offsets, ts_ms, value_cells(columns["value"]), None)
    schema = PAYLOADS[table]
    payload = pa.record_batch([columns[each.name].cast(each.type) for each in schema], schema=schema)
    return Assembled(offsets, ts_ms, np.arange(len(ts_ms)), payload)


def series_of(
    path: PartFile, footer: Footer, group: int, row_ids: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Their ids, and the offsets of their rows."""
    count = footer.series_counts[group]
    ids, offsets = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    if _find_runs(row_ids, ids, offsets) != count:
        raise DamagedFileError(f"{path} disagrees with its footer")
    return ids, offsets


@kernel
def _find_runs(row_ids: I64, ids: MutI64, offsets: MutI64) -> int:
    count, previous = 0, -1
    for row in range(len(row_ids)):
        if row_ids[row] != previous:
            if count == len(ids):
                return -1
            previous = row_ids[row]
            ids[count], offsets[count] = previous, row
            count += 1
    offsets[count] = len(row_ids)
    return count


@helper
def _first_at_least_near(values: I64, low: Int, high: Int, wanted: int, guess: Int) -> Int:
    """A good guess touches one cache line, where a search would touch several."""
    near_low, near_high = max(guess - 1, low), min(guess + 1, high)
    is_near = (
        near_low <= near_high
        and (near_low == low or values[near_low - 1] < wanted)
        and (near_high == high or values[near_high] >= wanted)
    )
    return first_at_least(values, near_low if is_near else low, near_high if is_near else high, wanted)


@kernel
def _find_rows(
    ids: I64,
    starts: I64,
    ends: I64,
    ts_ms: I64,
    wanted: I64,
    start_ms: int,
    end_ms: int,
    out_starts: MutI64,
    out_ends: MutI64,
) -> int:
    return find_runs_within(
        borrowed(ids), starts, ends, borrowed(ts_ms), wanted, start_ms, end_ms, out_starts, out_ends
    )


@helper
def find_runs_within(
    ids: I64,
    starts: I64,
    ends: I64,
    ts_ms: I64,
    wanted: I64,
    start_ms: int,
    end_ms: int,
    out_starts: MutI64,
    out_ends: MutI64,
) -> int:
    count = 0
    at: Int = 0
    before: Int = 0
    after: Int = 0
    for i in range(len(wanted)):
        if at == len(ids) or ids[at] != wanted[i]:
            at = first_at_least(ids, np.int64(0), len(ids), wanted[i])
        out_starts[i], out_ends[i] = 0, 0
        if at < len(ids) and ids[at] == wanted[i]:
            # Neighbouring series are mostly scraped alike, so the last one says where to look.
            low, high, later = starts[at], ends[at], min(at + SERIES_AHEAD, len(ids) - 1)
            will_read(ts_ms, starts[later] + before)
            will_read(ts_ms, ends[later] - after - 1)
            out_starts[i] = _first_at_least_near(ts_ms, low, high, start_ms, low + before)
            out_ends[i] = _first_at_least_near(ts_ms, out_starts[i], high, end_ms + 1, high - after)
            before, after = out_starts[i] - low, high - out_ends[i]
            count += out_ends[i] - out_starts[i]
            at += 1
    return count
