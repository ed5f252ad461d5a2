"""Lets DuckDB read the paths that a listing gave out, with no disk and no network of its own."""

from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

import duckdb
from fsspec import AbstractFileSystem

from .remote_file import RemoteFile
from .snapshot import REMOTE, Ask

_CACHED_SIZES = 2**16
# Files never change, so DuckDB may keep whatever it has read.
_MODIFIED = datetime(2000, 1, 1, tzinfo=UTC)


def add_listed_files(connection: duckdb.DuckDBPyConnection, ask: Ask) -> None:
    connection.register_filesystem(_RemoteFiles(ask))
    connection.execute("SET GLOBAL parquet_metadata_cache = true")  # A plan names each file several times.
    # Its cache rounds reads to blocks, which would take in columns that the query does not need.
    connection.execute("SET GLOBAL enable_external_file_cache = false")


class _RemoteFiles(AbstractFileSystem):
    """Only what DuckDB calls."""

    protocol = REMOTE.removesuffix("://")
    cachable = False

    def __init__(self, ask: Ask) -> None:
        super().__init__()
        self._ask = ask
        self._size_of = lru_cache(_CACHED_SIZES)(partial(ask, "size"))

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [path]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._size_of(path)}

    def modified(self, path: str) -> datetime:
        return _MODIFIED

    def open(self, path: str, mode: str = "rb", *_: Any, **__: Any) -> RemoteFile:
        if mode != "rb":
            raise PermissionError(f"{path} can only be read")
        return RemoteFile(self._ask, path, self._size_of(path))
