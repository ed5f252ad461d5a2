"""A segment on disk: its public Parquet file, its private index, and its hours.

The first two hold the same series, so either can be rebuilt from the other. The last two start with
`_HEADER`. An index then has the packed arrays that `segment_kernels.py` defines, in any order. The hours are
a uint32 for each series, as `hours.py` defines it, under zstd.

So that a piece can be verified alone, an index ends with the CRC-32 of all that lies between the header and
each multiple of CHUNK_BYTES, as uint32 from the zeroth to the header's own, and then `_TRAILER`. An index of
format 1 lacks these until maintenance adds them.

The Parquet file has only plain fingerprints. Its metadata says which rows have a strong one in the index.
"""

import base64
import os
import struct
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import arrow_of
from promlake.common.errors import DamagedFileError
from promlake.common.packing import pack, unpack
from promlake.common.units import KIB
from promlake.model.labels import METRIC_NAME, sorted_dictionary
from promlake.model.strong_fingerprint import plain_fingerprints, strong_fingerprints_of
from promlake.storage.parquet.columns import reporting_damage

from .segment import Segment
from .series_table import fingerprint_column, record_of_series

_VERSION = 1
_HEADER = struct.Struct("<8sII")  # Magic, version, and the CRC-32 of what follows.
HEADER_BYTES = _HEADER.size
_INDEX_MAGIC, _HOURS_MAGIC = b"PLKINDEX", b"PLKHOURS"
_TRAILER = struct.Struct("<Q8s")  # Where the checksums start, and a magic.
_TRAILER_MAGIC = b"PLKCHUNK"
CHUNK_BYTES = 16 * KIB
# A bit for each row, under zstd and Base64.
_STRONG_ROWS = "promlake.strong_rows"
# A process may have only so many mappings.
LEAST_MAPPED_BYTES = 64 * KIB


def write_index(path: Path, segment: Segment) -> None:
    body = pack(segment.fields)
    checksums = chunk_checksums(body)
    header = _HEADER.pack(_INDEX_MAGIC, _VERSION, checksums[-1])
    trailer = _TRAILER.pack(HEADER_BYTES + sum(map(len, body)), _TRAILER_MAGIC)
    durable.write_file(path, [header, *body, checksums.tobytes(), trailer])


def read_index(path: Path, day: int) -> Segment:
    """Verifies all of it. A large file is mapped, so only the pages in use take memory."""
    with path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        size_bytes, stored = _read_trailer(file, file_bytes) or (file_bytes, None)
        file.seek(0)
        header, step = file.read(HEADER_BYTES), 64 * CHUNK_BYTES
        # Not through the mapping, whose pages would then all be in use.
        found = chunk_checksums(
            file.read(min(step, size_bytes - at)) for at in range(HEADER_BYTES, size_bytes, step)
        )
        is_intact = stored is None or np.array_equal(found, stored)
        if not is_intact or header != _HEADER.pack(_INDEX_MAGIC, _VERSION, found[-1]):
            raise DamagedFileError(f"{path} fails its checksum")
        file.seek(0)
        content = map_file(path) if file_bytes >= LEAST_MAPPED_BYTES else memoryview(file.read())
    return Segment(path.stem, day, unpack(content[HEADER_BYTES:]))


def read_chunk_checksums(path: Path) -> tuple[int, NDArray[np.uint32]] | None:
    """The size of an index without its checksums, and those. None if it can only be read whole."""
    with path.open("rb", buffering=0) as file:
        return _read_trailer(file, os.fstat(file.fileno()).st_size)


def chunk_checksums(body: Iterable[bytes | memoryview]) -> NDArray[np.uint32]:
    checksums, position = [0], HEADER_BYTES
    for piece in (memoryview(given) for given in body):
        while len(piece):
            if position == HEADER_BYTES or position % CHUNK_BYTES == 0:
                checksums.append(checksums[-1])
            taken, piece = piece[: (room := CHUNK_BYTES - position % CHUNK_BYTES)], piece[room:]
            checksums[-1] = crc32(taken, checksums[-1])
            position += len(taken)
    return np.array(checksums, "<u4")


def map_file(path: Path) -> memoryview:
    with pa.memory_map(str(path)) as mapped:  # Python's own mapping keeps a descriptor.
        size_bytes, start = mapped.size(), mapped.read_buffer(1)  # It reads ahead all that it is asked for.
    return memoryview(pa.foreign_buffer(start.address, size_bytes, start)).cast("B")


def write_hours(path: Path, hours: NDArray[np.uint32]) -> None:
    durable.write_file(path, [encode_hours(hours)])


def encode_hours(hours: NDArray[np.uint32]) -> bytes:
    body = bytes(cramjam.zstd.compress(hours.view(np.uint8), level=1))
    return _HEADER.pack(_HOURS_MAGIC, _VERSION, crc32(body)) + body


def read_hours(path: Path) -> NDArray[np.uint32]:
    return decode_hours(path.read_bytes(), path)


def decode_hours(encoded: bytes, origin: object) -> NDArray[np.uint32]:
    body = encoded[HEADER_BYTES:]
    # An unknown version counts as damage, since these files can be rebuilt.
    if encoded[:HEADER_BYTES] != _HEADER.pack(_HOURS_MAGIC, _VERSION, crc32(body)):
        raise DamagedFileError(f"{origin} fails its checksum")
    return np.frombuffer(bytes(cramjam.zstd.decompress(body)), np.uint32)


def write_series_parquet(path: Path, segment: Segment) -> None:
    labels = segment.label_rows(with_metric=False)
    metrics = segment.column(METRIC_NAME, np.arange(len(segment)))
    fingerprints = plain_fingerprints(segment.fingerprints, lambda rows: segment.record_of(rows).labels)
    metadata = {"promlake": f'{{"version":{_VERSION}}}'}
    if segment.has_strong_fingerprints:
        bits = np.packbits(fingerprints[:, 0] != segment.fingerprints[:, 0])
        metadata[_STRONG_ROWS] = base64.b64encode(cramjam.zstd.compress(bits)).decode()

    def by_dictionary(strings: pa.StringArray) -> pa.DictionaryArray:
        codes, distinct = sorted_dictionary(strings)
        return pa.DictionaryArray.from_arrays(arrow_of(codes[labels.pairs]), distinct, safe=False)

    columns = {
        "series_id": arrow_of(segment.ids),
        "metric": pa.DictionaryArray.from_arrays(arrow_of(metrics.codes), metrics.values, safe=False),
        "fingerprint": fingerprint_column(fingerprints),
        "labels": pa.MapArray.from_arrays(
            arrow_of(labels.offsets.astype(np.int32)),
            by_dictionary(labels.names),
            by_dictionary(labels.values),
        ),
    }
    schema = pa.schema([pa.field(name, column.type, nullable=False) for name, column in columns.items()])
    with pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        compression_level=3,
        use_dictionary=["metric", "labels.key_value.key", "labels.key_value.value"],
        dictionary_pagesize_limit=1 << 30,
        column_encoding={"series_id": "DELTA_BINARY_PACKED"},
        write_statistics=["series_id", "metric"],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.write_table(pa.table(list(columns.values()), schema=schema), row_group_size=len(segment))
        writer.add_key_value_metadata(metadata)
    durable.sync(path)


def read_series_parquet(path: Path, day: int) -> Segment:
    with reporting_damage(path):
        file = pq.ParquetFile(path, page_checksum_verification=True)
        is_strong, records = _strong_rows(file.metadata), []
        for batch in file.iter_batches(16384, use_threads=False):
            record = record_of_series(day, batch)
            if len(rows := np.flatnonzero(is_strong[: len(batch)])):
                record = replace(record, fingerprints=record.fingerprints.copy())
                record.fingerprints[rows] = strong_fingerprints_of(record.labels.take(rows))
            is_strong = is_strong[len(batch) :]
            records.append(record)
        # Checksums cover the pages, but not the footer that counts their rows.
        if sum(len(record.ids) for record in records) != file.metadata.num_rows:
            raise DamagedFileError(f"{path} disagrees with its footer")
        return Segment.build(records, path.stem)


def _strong_rows(metadata: pq.FileMetaData) -> NDArray[np.uint8]:
    text = (metadata.metadata or {}).get(_STRONG_ROWS.encode())
    bits = bytes(cramjam.zstd.decompress(base64.b64decode(text))) if text else b""
    return np.unpackbits(np.frombuffer(bits, np.uint8))


def _read_trailer(file: BinaryIO, file_bytes: int) -> tuple[int, NDArray[np.uint32]] | None:
    most_bytes = _TRAILER.size + 4 * (file_bytes // CHUNK_BYTES + 2)
    file.seek(max(file_bytes - most_bytes, 0))
    if len(tail := file.read(most_bytes)) < _TRAILER.size:
        return None
    size_bytes, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
    table_bytes = 4 * (-(-size_bytes // CHUNK_BYTES) + 1)
    if magic != _TRAILER_MAGIC or size_bytes + table_bytes + _TRAILER.size != file_bytes:
        return None
    return size_bytes, np.frombuffer(tail[-_TRAILER.size - table_bytes : -_TRAILER.size], "<u4")
