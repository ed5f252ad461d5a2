"""Byte ranges of a bucket's immutable objects, through a cache on the local disk."""

import hashlib
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DamagedFileError

from . import keys
from .bucket import Bucket, BucketError

_REQUESTS_AT_ONCE = 16
_DISK_BLOCK_BYTES = 4096
# Each entry also takes some memory.
_MOST_ENTRIES = 200_000


class ObjectCache:
    """Thread-safe. The cache starts empty, and a fault in it only costs a request."""

    def __init__(self, bucket: Bucket, folder: Path, budget_bytes: int) -> None:
        self.bucket = bucket
        self.pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "promlake-bucket")
        self.size_bytes = 0
        self._budget_bytes = budget_bytes
        self._entries: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()
        self._folder = folder / durable.unique_name()
        if budget_bytes:
            threading.Thread(target=self._remove_earlier_caches, name="promlake-cache", daemon=True).start()

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def get(self, writer_id: str, key: str) -> bytes:
        """A whole object, not cached."""
        try:
            return self.bucket.get(key)
        except FileNotFoundError:
            return self.bucket.get(keys.retired_key(writer_id, key))

    def read(self, writer_id: str, key: str, start: int, end: int) -> bytes:
        name = _entry_name(key, start, end)
        content = self._cached(name)
        if content is None:
            content = self.fetch(writer_id, key, start, end)
            self._keep(name, content)
        return content

    def fetch(self, writer_id: str, key: str, start: int, end: int) -> bytes:
        """Like `read`, but not cached."""
        try:
            return self.bucket.get_range(key, start, end)
        except FileNotFoundError:
            return self.bucket.get_range(keys.retired_key(writer_id, key), start, end)

    def file(self, writer_id: str, key: str) -> "ObjectFile":
        return ObjectFile(self, writer_id, key)

    def forget(self, file: "ObjectFile") -> None:
        """Drop from the cache what was read through it."""
        for start, end in file.ranges:
            name = _entry_name(file.key, start, end)
            with self._lock, suppress(OSError):
                self.size_bytes -= self._entries.pop(name, 0)
                (self._folder / name).unlink()

    @contextmanager
    def opened(self, writer_id: str, key: str, *, is_replaceable: bool = False) -> Iterator["ObjectFile"]:
        """An object that is missing or damaged is asked for again next time.

        It raises BucketError, or DamagedFileError if the caller can do without it.
        """
        file = self.file(writer_id, key)
        try:
            yield file
        except (FileNotFoundError, DamagedFileError) as error:
            self.forget(file)
            fault = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
            if is_replaceable:
                raise DamagedFileError(f"{file} {fault}") from error
            raise BucketError(
                f"{file} {fault}. Restore it from the bucket's versions or a backup, or leave out its hour."
            ) from error

    def _cached(self, name: str) -> bytes | None:
        with self._lock:
            if name not in self._entries:
                return None
            self._entries.move_to_end(name)
        with suppress(OSError), (self._folder / name).open("rb") as file:
            checksum, content = file.read(4), file.read()
            if checksum == _checksum(content):
                return content
        return None

    def _keep(self, name: str, content: bytes) -> None:
        size_bytes = (len(content) + 4) // _DISK_BLOCK_BYTES * _DISK_BLOCK_BYTES + _DISK_BLOCK_BYTES
        if size_bytes > self._budget_bytes:
            return
        with self._lock, suppress(OSError):
            self.size_bytes += size_bytes - self._entries.pop(name, 0)
            self._entries[name] = size_bytes
            while self.size_bytes > self._budget_bytes or len(self._entries) > _MOST_ENTRIES:
                oldest, oldest_bytes = self._entries.popitem(last=False)
                self.size_bytes -= oldest_bytes
                (self._folder / oldest).unlink(missing_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(_checksum(content) + content)

    def _remove_earlier_caches(self) -> None:
        for name in durable.list_names(self._folder.parent):
            if name != self._folder.name:
                with suppress(OSError):
                    durable.remove(self._folder.parent / name)


@dataclass(eq=False)
class ObjectFile:
    """An object that Parquet's readers can read by range. `ranges` are those read so far."""

    _objects: ObjectCache
    _writer_id: str
    key: str
    ranges: list[tuple[int, int]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self._objects.bucket.url}/{self.key}"

    def read_range(self, start: int, end: int) -> bytes:
        self.ranges.append((start, end))
        return self._objects.read(self._writer_id, self.key, start, end)


def _entry_name(key: str, start: int, end: int) -> str:
    return hashlib.blake2b(f"{start}-{end}/{key}".encode(), digest_size=16).hexdigest()


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
