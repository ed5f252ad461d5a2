"""A file that is read by range, through a listing."""

import io
from threading import get_ident

import pyarrow.parquet as pq

from .snapshot import Ask

MAX_READ_BYTES = 8 * 2**20


class RemoteFile(io.RawIOBase):
    def __init__(self, ask: Ask, path: str, size_bytes: int) -> None:
        self._ask = ask
        self._path = path
        self._size_bytes = size_bytes
        # DuckDB's threads share a file, and another may run between one's seek and its read.
        self._positions: dict[int, int] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._positions.get(get_ident(), 0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._positions[get_ident()] = offset + (0, self.tell(), self._size_bytes)[whence]
        return self.tell()

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        end = self._size_bytes if size < 0 else min(start + size, self._size_bytes)
        starts = range(start, end, MAX_READ_BYTES)
        content = b"".join(self._ask("read", self._path, at, min(at + MAX_READ_BYTES, end)) for at in starts)
        self.seek(start + len(content))
        return content


def open_parquet(ask: Ask, path: str) -> pq.ParquetFile:
    return pq.ParquetFile(RemoteFile(ask, path, ask("size", path)), pre_buffer=False)
