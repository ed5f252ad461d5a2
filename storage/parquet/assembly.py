"""A Parquet file whose row groups may each encode a column differently.

The format allows that, but an Arrow writer has one encoding for a column. So each stretch of row groups
gets a writer of its own on the same file, and their footers are joined at the end.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .footers import MAGIC, fetch_footer, parse_footer


class ParquetFileWriter:
    def __init__(self, path: Path, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        self.path = path
        self.schema = schema
        self._options = options
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        self._sink = pa.OSFile(self._descriptor, "wb")  # It owns the descriptor, and shares its position.
        self._data_end = len(MAGIC)
        self._writer: pq.ParquetWriter | None = None
        self._encodings: Mapping[str, Any] = {}
        self._footers: list[pq.FileMetaData] = []

    def write_group(self, columns: list[pa.Array], encodings: Mapping[str, Any]) -> None:
        """`encodings` are further options of the writer."""
        if encodings != self._encodings:
            self._end_stretch()
        if self._writer is None:
            # A writer must start at 0, where it writes the magic again. Its offsets follow the position.
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            self._writer = pq.ParquetWriter(self._sink, self.schema, **encodings, **self._options)
            os.lseek(self._descriptor, self._data_end, os.SEEK_SET)
            self._encodings = encodings
        self._writer.write_table(pa.Table.from_arrays(columns, schema=self.schema), len(columns[0]))

    def finish(self, key_values: Mapping[str, bytes]) -> None:
        """Write the footer, sync and close."""
        self._end_stretch()
        empty, joined = pa.BufferOutputStream(), pa.BufferOutputStream()
        with pq.ParquetWriter(empty, self.schema, **self._options) as writer:
            writer.add_key_value_metadata(key_values)
        footer = pq.read_metadata(pa.BufferReader(empty.getvalue()))
        for stretch in self._footers:
            footer.append_row_groups(stretch)
        footer.write_metadata_file(joined)
        os.lseek(self._descriptor, self._data_end, os.SEEK_SET)
        self._sink.write(joined.getvalue()[len(MAGIC) :])
        os.ftruncate(self._descriptor, self._sink.tell())
        os.fsync(self._descriptor)
        self._sink.close()

    def abandon(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.is_open = False  # Or it would try to finish the file when it is collected.
        del writer
        self._sink.close()

    def _end_stretch(self) -> None:
        if self._writer is None:
            return
        self._writer.close()
        self._writer = None
        end = self._sink.tell()
        footer = fetch_footer(
            lambda start, stop: os.pread(self._descriptor, stop - start, start), end, self.path
        )
        self._data_end = end - len(footer)
        self._footers.append(parse_footer(footer))
