"""From a directory's series tables to remote-write requests: few series each, with all their points."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from promlake.common.arrays import arrow_of, numpy_of, offsets_of, ranges_within
from promlake.common.jit import I64, U8, MutU8, helper, kernel
from promlake.common.protobuf_writing import DELIMITED, LENGTH_BYTES, fill_length, put_bytes, put_varint
from promlake.common.units import MIB
from promlake.common.words import as_int, borrowed
from promlake.ingest.metadata import family_of
from promlake.model.read_messages import MetadataList, MetricDescription

from .span import TimeSpan
from .tsdb.binary import binary_buffers
from .tsdb.keys import key_of, starts_a_series
from .tsdb.points import Points

# A byte of a histogram can be a bucket, which the server counts as eight against its limit of 32 MiB.
_WRITE_BYTES = 3 * MIB
_DESCRIPTIONS_PER_WRITE = 1000


class Write(NamedTuple):
    """It has `points` within the span. Once it is stored, so is every series up to `last_key`, if given."""

    body: bytes
    span: TimeSpan
    points: int
    are_exemplars: bool
    last_key: bytes | None


def writes_of(
    tables: Iterable[pa.Table], span: TimeSpan, external_labels: Mapping[str, str]
) -> Iterator[Write]:
    """The tables hold the span with its neighbours. Of a series' samples at one time, the first counts."""
    added = np.frombuffer(key_of(external_labels), np.uint8)
    for table in _enlarged(tables):
        keys = table["key"].combine_chunks()
        is_new = starts_a_series(keys)
        keys = keys.take(arrow_of(np.flatnonzero(is_new)))
        times, fields = (table[name].combine_chunks() for name in ("ts_ms", "fields"))
        series = (np.cumsum(is_new) - 1).repeat(numpy_of(pc.list_value_length(times), np.int64))
        points = Points(series, numpy_of(times.flatten(), np.int64), fields.flatten())
        are_exemplars = points.are_exemplars()
        exemplars, samples = (_in_order(points.where(mask), span) for mask in (are_exemplars, ~are_exemplars))
        for body, part, count, _ in _requests(keys, exemplars, span, added):
            yield Write(body, part, count, True, None)
        for body, part, count, last_key in _requests(keys, samples, span, added):
            yield Write(body, part, count, False, last_key if part.end_ms == span.end_ms else None)


def metadata_writes(metadata: Mapping[str, tuple[int, bytes, bytes]]) -> Iterator[bytes]:
    descriptions = [
        MetricDescription(
            type=kind, family=family_of(name, kind), help=help_text, unit=unit
        ).SerializeToString()
        for name, (kind, help_text, unit) in metadata.items()
    ]
    for first in range(0, len(descriptions), _DESCRIPTIONS_PER_WRITE):
        request = MetadataList(descriptions=descriptions[first : first + _DESCRIPTIONS_PER_WRITE])
        yield bytes(cramjam.snappy.compress_raw(request.SerializeToString()))


def _enlarged(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins small tables, since each request costs the server a look-up and an fsync."""
    waiting, size_bytes = [], 0
    for table in tables:
        waiting.append(table)
        size_bytes += table.nbytes
        if size_bytes >= _WRITE_BYTES:
            yield pa.concat_tables(waiting)
            waiting, size_bytes = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _in_order(points: Points, span: TimeSpan) -> Points:
    """By series and time, without repeats."""
    start_ms, end_ms = span.with_neighbours()
    points = points.sorted_by(points.series * (end_ms + 1 - start_ms) + (points.ts_ms - start_ms))
    return points.where((np.diff(points.series, prepend=-1) != 0) | (np.diff(points.ts_ms, prepend=0) != 0))


def _requests(
    keys: pa.LargeBinaryArray, points: Points, span: TimeSpan, added: U8
) -> Iterator[tuple[bytes, TimeSpan, int, bytes]]:
    """Each one's body and span, its points within that, and its last key."""
    is_inside, is_same_series = span.holds(points.ts_ms), np.diff(points.series) == 0
    # Only the nearest neighbour on each side tells the server anything.
    is_needed = is_inside.copy()
    is_needed[1:] |= is_inside[:-1] & is_same_series
    is_needed[:-1] |= is_inside[1:] & is_same_series
    points = points.where(is_needed)
    if not len(points.series):
        return
    bounds = np.append(np.flatnonzero(np.diff(points.series, prepend=-1)), len(points.series))
    keys, inside_before = (
        keys.take(arrow_of(points.series[bounds[:-1]])),
        offsets_of(is_inside[is_needed])[bounds],
    )
    (key_offsets, key_data), (field_offsets, fields) = binary_buffers(keys), binary_buffers(points.fields)
    field_offsets = field_offsets[bounds]
    label_offsets = key_offsets + len(added) * np.arange(len(bounds))
    sizes = field_offsets + 2 * label_offsets
    even_bytes = sizes[-1] // (sizes[-1] // _WRITE_BYTES + 1) + np.diff(sizes).max()
    for first, end in ranges_within(sizes, int(min(even_bytes, _WRITE_BYTES))):
        count = int(inside_before[end] - inside_before[first])
        if sizes[end] - sizes[first] > _WRITE_BYTES and count > 1:
            alone, middle_ms = points.take(np.arange(bounds[first], bounds[end])), sum(span) // 2
            alone = alone._replace(series=np.full(len(alone.series), first))
            for half in (TimeSpan(span.start_ms, middle_ms), TimeSpan(middle_ms + 1, span.end_ms)):
                yield from _requests(keys, alone, half, added)
            continue
        # A label takes at least two bytes of a key, and at most eighteen more here.
        room = sizes[end] - sizes[first] + 8 * (label_offsets[end] - label_offsets[first] + end - first)
        out = np.empty(room, np.uint8)
        used = _write_series(
            key_offsets[first : end + 1], key_data, added, field_offsets[first : end + 1], fields, out
        )
        yield bytes(cramjam.snappy.compress_raw(out[:used])), span, count, keys[end - 1].as_py()


@kernel
def _write_series(key_offsets: I64, keys: U8, added: U8, field_offsets: I64, fields: U8, out: MutU8) -> int:
    keys, added, fields, out = borrowed(keys), borrowed(added), borrowed(fields), borrowed(out)
    at = as_int(0)
    for i in range(len(key_offsets) - 1):
        out[at] = 1 << 3 | DELIMITED
        at = start = at + 1 + LENGTH_BYTES
        position = key_offsets[i]
        while position < key_offsets[i + 1]:
            at, position = _put_label(out, at, keys, position)
        position = as_int(0)
        while position < len(added):
            after, following = _put_label(out, at, added, position)
            # As in Prometheus's remote write, a series' own label wins.
            if not _has_name(keys, key_offsets[i], key_offsets[i + 1], added, position):
                at = after
            position = following
        at = put_bytes(out, at, fields, field_offsets[i], field_offsets[i + 1])
        fill_length(out, start, at)
    return at


@helper
def _part_end(key: U8, position: int) -> int:
    while key[position]:
        position += 1
    return position


@helper
def _put_label(out: MutU8, at: int, key: U8, position: int) -> tuple[int, int]:
    out[at] = 1 << 3 | DELIMITED
    at = start = at + 1 + LENGTH_BYTES
    for field in range(1, 3):
        length = _part_end(key, position) - position
        out[at] = field << 3 | DELIMITED
        at = put_varint(out, at + 1, length)
        for k in range(length):
            out[at + k] = key[position + k] - 1
        at, position = at + length, position + length + 1
    fill_length(out, start, at)
    return at, position


@helper
def _has_name(key: U8, position: int, end: int, other: U8, name: int) -> bool:
    while position < end:
        same = 0
        while key[position + same] and key[position + same] == other[name + same]:
            same += 1
        if key[position + same] == other[name + same]:
            return True
        position = _part_end(key, _part_end(key, position) + 1) + 1
    return False
