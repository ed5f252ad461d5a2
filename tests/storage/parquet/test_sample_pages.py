"""Pages of samples decode as Arrow wrote them, or are left to Arrow."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promlake.model.tables import STALE_BITS
from promlake.storage.parquet import parts
from promlake.storage.parquet.columns import value_column
from promlake.storage.parquet.page_headers import LEVEL_BYTES, NULLS, STORED_BYTES, list_pages
from promlake.storage.parquet.sample_pages import decode_cells, decode_integers
from tests.storage.helpers import MIDNIGHT_MS, STALE, keyed, open_store, read, series, write

PLAIN, DELTA, SPLIT = "PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"
KINDS = [(decode_integers, PLAIN), (decode_integers, DELTA), (decode_cells, PLAIN), (decode_cells, SPLIT)]


def numbers_of(count, bits=64, stale_share=0.0):
    rng = np.random.default_rng(count + bits)
    numbers = np.cumsum(rng.integers(-(2**63), 2**63, count) >> 64 - bits if bits else np.full(count, 15))
    return np.where(rng.random(count) < stale_share, STALE_BITS, numbers)


def chunk_of(numbers, decode, encoding, **options):
    column = value_column(numbers) if decode is decode_cells else pa.array(numbers)
    schema, sink = pa.schema([pa.field("x", column.type, decode is decode_cells)]), pa.BufferOutputStream()
    options = {"compression": "zstd", "write_page_checksum": True, "use_dictionary": False, **options}
    pq.write_table(pa.table([column], schema=schema), sink, column_encoding=encoding, **options)
    content = sink.getvalue()
    chunk = pq.read_metadata(pa.BufferReader(content)).row_group(0).column(0)
    return content.to_pybytes()[chunk.data_page_offset :][: chunk.total_compressed_size]


def with_page(levels, values, rows, nulls, encoding):
    """A chunk whose checksum holds, whatever the page is."""

    def field(number):
        number = number << 1 ^ number >> 63
        groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
        return bytes([0x15, *(group | 0x80 for group in groups[:-1]), groups[-1]])

    checksum = (zlib.crc32(levels + values) ^ 2**31) - 2**31
    size_bytes, number = len(levels + values), {PLAIN: 0, DELTA: 5, SPLIT: 9}[encoding]
    outer = b"".join(map(field, (3, size_bytes, size_bytes, checksum)))
    inner = b"".join(map(field, (rows, nulls, rows, number, len(levels), 0)))
    return outer + b"\x4c" + inner + b"\x12\0\0" + levels + values


@pytest.mark.parametrize(("decode", "encoding"), KINDS)
def test_every_width_length_and_share_of_nulls_comes_back(decode, encoding):
    cases = [(700, bits) for bits in range(65)] + [(count, 9) for count in (1, 2, 64, 65, 66, 257, 258)]
    cases += [(count, 64, share) for count in (1, 9, 5000) for share in (0.002, 0.5, 0.99, 1)]
    for case in cases:
        numbers = numbers_of(*case)
        for page_rows in (10_000, 300):
            decoded = decode(chunk_of(numbers, decode, encoding, max_rows_per_page=page_rows), len(numbers))
            assert decoded.tolist() == numbers.tolist(), case


@pytest.mark.parametrize(("decode", "encoding"), KINDS)
def test_a_flipped_bit_gives_nothing_or_changes_nothing(decode, encoding):
    numbers = numbers_of(20, 9, 0.2)
    chunk = chunk_of(numbers, decode, encoding, max_rows_per_page=12)
    for bit in range(8 * len(chunk)):
        damaged = bytearray(chunk)
        damaged[bit // 8] ^= 1 << bit % 8
        decoded = decode(bytes(damaged), len(numbers))
        assert decoded is None or decoded.tolist() == numbers.tolist()


@pytest.mark.parametrize(("decode", "encoding"), KINDS)
def test_a_page_that_is_cut_short_gives_nothing(decode, encoding):
    numbers = numbers_of(65, 20, 0.2)
    chunk = chunk_of(numbers, decode, encoding, compression="none")
    page = list_pages(chunk, 65)[0].tolist()
    stored = chunk[-page[STORED_BYTES] :]
    levels, values = stored[: page[LEVEL_BYTES]], stored[page[LEVEL_BYTES] :]

    def decoded(levels, values):
        return decode(with_page(levels, values, 65, page[NULLS], encoding), 65)

    assert decoded(levels, values).tolist() == numbers.tolist()
    assert all(decoded(levels, values[:end]) is None for end in range(len(values)))
    assert all(decoded(levels[:end], values) is None for end in range(len(levels)))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "snappy"},
        {"write_page_checksum": False},
        {"data_page_version": "1.0"},
    ],
)
def test_other_pages_are_left_to_arrow(options):
    assert decode_integers(chunk_of(numbers_of(100, 0), decode_integers, PLAIN, **options), 100) is None


@pytest.mark.parametrize(
    ("module", "unused", "stand_in"), [(pq, "ParquetFile", None), (parts, "decode_cells", lambda *_: None)]
)
def test_a_store_can_be_read_either_way(tmp_path, monkeypatch, module, unused, stand_in):
    samples = [(series("m", n=n % 7), MIDNIGHT_MS + n, STALE if n % 50 == 0 else n / 3) for n in range(500)]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
        monkeypatch.setattr(module, unused, stand_in)
        assert read(store) == keyed(samples)
