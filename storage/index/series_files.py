"""A segment on disk: its public Parquet file, its private index, and its hours.

The first two hold the same series, so either can be rebuilt from the other. The last two start with
`_HEADER`. An index then has the packed arrays that `segment_kernels.py` defines, in any order. The hours are
a uint32 for each series, as `hours.py` defines it, under zstd.
"""

import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import arrow_of
from promlake.common.errors import DamagedFileError
from promlake.common.packing import pack, unpack
from promlake.common.units import KIB, MIB
from promlake.model.labels import METRIC_NAME, sorted_dictionary
from promlake.storage.parquet.columns import reporting_damage
from promlake.storage.parquet.footers import OWN_CHECKSUM, fill_own_checksum

from .segment import Segment
from .series_table import record_of_series

_VERSION = 1
_HEADER = struct.Struct("<8sII")  # Magic, version, and the CRC-32 of what follows.
HEADER_BYTES = _HEADER.size
_INDEX_MAGIC, _HOURS_MAGIC = b"PLKINDEX", b"PLKHOURS"
# A process may have only so many mappings.
LEAST_MAPPED_BYTES = 64 * KIB


def write_index(path: Path, segment: Segment) -> None:
    durable.write_file(path, _with_header(_INDEX_MAGIC, pack(segment.fields)))


def read_index(path: Path, day: int) -> Segment:
    """A large file is mapped, so only the pages in use take memory. No descriptor stays open."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < LEAST_MAPPED_BYTES:
            return Segment(path.stem, day, unpack(_verified(path, _INDEX_MAGIC, memoryview(file.read()))))
        header, checksum = file.read(HEADER_BYTES), 0
        while block := file.read(MIB):  # Not through the mapping, whose pages would then all be in use.
            checksum = zlib.crc32(block, checksum)
    if header != _HEADER.pack(_INDEX_MAGIC, _VERSION, checksum):
        raise DamagedFileError(f"{path} fails its checksum")
    with pa.memory_map(str(path)) as mapped:  # Python's own mapping keeps a descriptor.
        content = memoryview(mapped.read_buffer()).cast("B")
    return Segment(path.stem, day, unpack(content[HEADER_BYTES:]))


def write_hours(path: Path, hours: NDArray[np.uint32]) -> None:
    durable.write_file(path, [encode_hours(hours)])


def encode_hours(hours: NDArray[np.uint32]) -> bytes:
    return b"".join(_with_header(_HOURS_MAGIC, [bytes(cramjam.zstd.compress(hours.view(np.uint8), level=1))]))


def read_hours(path: Path) -> NDArray[np.uint32]:
    return decode_hours(path.read_bytes(), path)


def decode_hours(encoded: bytes, origin: object) -> NDArray[np.uint32]:
    body = _verified(origin, _HOURS_MAGIC, memoryview(encoded))
    return np.frombuffer(bytes(cramjam.zstd.decompress(bytes(body))), np.uint32)


def write_series_parquet(path: Path, segment: Segment) -> None:
    labels = segment.label_rows(with_metric=False)
    metrics = segment.column(METRIC_NAME, np.arange(len(segment)))

    def by_dictionary(strings: pa.StringArray) -> pa.DictionaryArray:
        codes, distinct = sorted_dictionary(strings)
        return pa.DictionaryArray.from_arrays(arrow_of(codes[labels.pairs]), distinct, safe=False)

    columns = {
        "series_id": arrow_of(segment.ids),
        "metric": pa.DictionaryArray.from_arrays(arrow_of(metrics.codes), metrics.values, safe=False),
        "fingerprint": pa.Array.from_buffers(
            pa.binary(16), len(segment), [None, pa.py_buffer(segment.fingerprints)]
        ),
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
        writer.add_key_value_metadata({"promlake": f'{{"version":{_VERSION}}}', **OWN_CHECKSUM})
    fill_own_checksum(path)
    durable.sync(path)


def read_series_parquet(path: Path, day: int) -> Segment:
    with reporting_damage(path):
        batches = pq.ParquetFile(path, page_checksum_verification=True).iter_batches(16384, use_threads=False)
        records = [record_of_series(day, batch) for batch in batches]
        return Segment.build(records, path.stem)


def _with_header(magic: bytes, body: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    checksum = 0
    for piece in body:
        checksum = zlib.crc32(piece, checksum)
    return [_HEADER.pack(magic, _VERSION, checksum), *body]


def _verified(origin: object, magic: bytes, content: memoryview) -> memoryview:
    body = content[_HEADER.size :]
    # An unknown version counts as damage, since these files can be rebuilt.
    if content[: _HEADER.size] != _HEADER.pack(magic, _VERSION, zlib.crc32(body)):
        raise DamagedFileError(f"{origin} fails its checksum")
    return body
