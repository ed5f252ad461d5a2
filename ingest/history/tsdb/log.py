"""The framing of Prometheus's write-ahead logs: segments, pages, fragments and compression."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import cramjam
import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.jit import U8, MutI64x2D, kernel
from promlake.common.units import MIB
from promlake.common.words import PADDING_BYTES, as_int

from .binary import ReportDamage, big_endian, has_checksum, padded

_PAGE_BYTES = 32 * 1024
_HEADER_BYTES = 7
_WHOLE, _FIRST, _MIDDLE, _LAST, _CUT_OFF, _DAMAGED = range(1, 7)
_SNAPPY, _ZSTD = 8, 16
_SNAPPY_BEST_RATIO = 32
_BATCH_BYTES = MIB


class Records(NamedTuple):
    """Record `i` is `data[offsets[i]:offsets[i + 1]]`, and its first byte is its type."""

    segment: Path
    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]


def numbered_files(folder: Path, prefix: str = "") -> dict[int, Path]:
    """In order. Leftovers, which end in .tmp, are not among them."""
    paths = [path for path in folder.iterdir() if path.name.startswith(prefix)] if folder.is_dir() else []
    numbers = ((path.name.removeprefix(prefix), path) for path in paths)
    return dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))


def segments_of(folder: Path, report: ReportDamage) -> list[Path]:
    """Those of the last checkpoint, and then those that it does not replace."""
    checkpoints, segments = numbered_files(folder, "checkpoint."), numbered_files(folder)
    replaced = max(checkpoints, default=min(segments, default=0) - 1)
    numbers = [number for number in segments if number > replaced]
    for before, after in itertools.pairwise([replaced, *numbers]):
        if after != before + 1:
            report(f"{folder}: the segments between {before} and {after} are missing")
    earlier = numbered_files(checkpoints[replaced]).values() if checkpoints else ()
    return [*earlier, *(segments[number] for number in numbers)]


def read_records(
    segment: Path, types: Collection[int], may_be_torn: bool, report: ReportDamage
) -> Iterator[Records]:
    """Batches of the records of these types. A last record that a crash cut off was never acknowledged."""
    batch: list[bytes] = []
    size_bytes = 0
    for record in itertools.chain(_records(segment, may_be_torn, report), [None]):
        if record and record[0] in types:
            batch.append(record)
            size_bytes += len(record)
        if batch and (record is None or size_bytes >= _BATCH_BYTES):
            lengths = np.fromiter(map(len, batch), np.int64, len(batch))
            yield Records(segment, padded(b"".join(batch)), offsets_of(lengths))
            batch, size_bytes = [], 0


def _records(segment: Path, may_be_torn: bool, report: ReportDamage) -> Iterator[bytes]:
    """After damage it goes on with the next record that is whole."""
    parts: list[bytes] = []
    damage = f"{segment}: some records are damaged"
    for flags, content in _fragments(segment, report):
        kind = flags & 7
        if kind == _CUT_OFF and may_be_torn:
            return
        if kind > _LAST or bool(parts) != (kind in (_MIDDLE, _LAST)):
            report(damage)
            parts = []
            if kind not in (_WHOLE, _FIRST):
                continue
        parts.append(content)
        if kind in (_WHOLE, _LAST):
            try:
                yield _decompressed(b"".join(parts), flags)
            except cramjam.DecompressionError:
                report(damage)
            parts = []
    if parts and not may_be_torn:
        report(damage)


def _decompressed(record: bytes, flags: int) -> bytes:
    if flags & _SNAPPY:
        if cramjam.snappy.decompress_raw_len(record) > _SNAPPY_BEST_RATIO * len(record):
            raise cramjam.DecompressionError
        return bytes(cramjam.snappy.decompress_raw(record))
    return bytes(cramjam.zstd.decompress(record)) if flags & _ZSTD else record


def _fragments(segment: Path, report: ReportDamage) -> Iterator[tuple[int, bytes]]:
    try:
        with segment.open("rb") as file:
            while pages := file.read(_BATCH_BYTES):
                rows = np.empty((len(pages) // _HEADER_BYTES + len(pages) // _PAGE_BYTES + 1, 3), np.int64)
                for flags, start, end in rows[: _find_fragments(padded(pages), rows)].tolist():
                    yield flags, pages[start:end]
    except OSError as error:
        report(f"{segment}: {error.strerror}")


@kernel
def _find_fragments(data: U8, rows: MutI64x2D) -> int:
    """Each one's flags, start and end. Damage takes the rest of its page."""
    size = len(data) - PADDING_BYTES
    position = count = as_int(0)
    while position < size:
        page_end = (position // _PAGE_BYTES + 1) * _PAGE_BYTES
        flags, start = as_int(data[position]), position + _HEADER_BYTES
        end = start + (big_endian(data, position) >> 40 & 0xFFFF)
        if flags == 0:
            while position < min(page_end, size) and data[position] == 0:
                position += 1
            if position == min(page_end, size):
                continue
        if not _WHOLE <= flags & 7 <= _LAST or end > page_end:
            flags, end = _DAMAGED, page_end
        elif end > size:
            flags, end = _CUT_OFF, page_end
        elif not has_checksum(data, start, end, position + 3):
            flags, end = _DAMAGED, page_end
        rows[count, 0], rows[count, 1], rows[count, 2] = flags, start, end
        position, count = end, count + 1
    return count
