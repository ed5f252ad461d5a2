"""An object store, through obstore. A missing object raises FileNotFoundError, and any fault BucketError."""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.common import durable
from promlake.common.errors import DataDirectoryError, UnreachableError
from promlake.common.units import MIB
from promlake.storage.bucket.settings import BucketSettings

from .credentials import missing_credentials
from .faults import fault_of
from .keys import MARKER

PIECE_BYTES = 8 * MIB
_RETRY_AFTER_SECONDS = 5.0
# There are enough retries to last until the timeout, however short the random pauses are.
RETRIES = {
    "max_retries": 40,
    "retry_timeout": timedelta(seconds=4),
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=1), "base": 3},
}
# `read_timeout` is the longest silence. An upload hears nothing until it has sent a whole piece.
_TIMEOUTS = {"connect_timeout": "3s", "read_timeout": "20s", "timeout": "60s"}
# For ranges, which queries wait for. A slow answer keeps arriving, so only `timeout` bounds it.
RANGE_TIMEOUTS = _TIMEOUTS | {"read_timeout": "8s"}
# For documents and listings, which a start, a stop and every query of a query node wait for.
_SMALL_TIMEOUTS = _TIMEOUTS | {"read_timeout": "4s"}
# A failure that took this long shows a bucket that hangs. Bulk requests then fail at once for a while, or
# they would tie up the threads that also read local files. Any answer ends that.
HANG_SECONDS = 2.0
AVOID_SECONDS = 15.0
_BULK_OPERATIONS = ("get_range", "verify", "move", "delete")
# Google allows one write a second to an object.
SECONDS_BETWEEN_UPDATES = {"gs": 1.0}
COPY_WAIT_SECONDS = 10.0
_VARIABLE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_"}
# What the store calls one state of an object: its `e_tag`, its `version`, or both.
Version = dict[str, str]


class BucketError(UnreachableError):
    pass


class LostRaceError(Exception):
    """Someone else created or changed the object first."""


class Bucket:
    """Thread-safe. `is_failing` tells how the latest request went."""

    def __init__(self, settings: BucketSettings, registry: CollectorRegistry | None = None) -> None:
        assert settings.object_store is not None
        self.url = settings.object_store
        self.is_failing = False
        self._avoided_until = 0.0
        self._last_fault = ""
        self._was_marked = False
        parts = urlsplit(self.url)
        self._seconds_between_updates = SECONDS_BETWEEN_UPDATES.get(parts.scheme, 0.0)
        self._next_update_at = 0.0
        self._folder = Path(unquote(parts.path)) if parts.scheme == "file" else None
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError:
            raise DataDirectoryError(
                "object_store needs an extra: in the checkout, run pip install '.[object-store]'"
            ) from None
        self._errors: Any = obstore.exceptions
        try:
            stores: list[Any] = [
                obstore.store.LocalStore(self._folder, mkdir=True, automatic_cleanup=False)
                if self._folder
                else obstore.store.from_url(self.url, **_options(parts.scheme, settings, timeouts))
                for timeouts in (_TIMEOUTS, RANGE_TIMEOUTS, _SMALL_TIMEOUTS)
            ]
            self._store, self._range_store, self._small_store = stores
        except (self._errors.BaseError, ValueError, OSError) as error:
            raise DataDirectoryError(
                f"Cannot use the object store {self.url}: {fault_of(error).text}. "
                "Check object_store and object_store_options."
            ) from None
        self._requests, self._failures, self._bytes = (
            Counter(f"promlake_object_store_{name}", description, ["operation"], registry=registry)
            for name, description in (
                ("requests", "Requests to the bucket."),
                ("failures", "Those that failed, after their retries."),
                ("bytes", "Bytes that they carried."),
            )
        )
        for operation in ("get", "get_range", "put", "move", "delete", "list", "verify"):
            for counter in (self._requests, self._failures, self._bytes):
                counter.labels(operation)
        self._refusals = Counter(
            "promlake_object_store_refused_objects",
            "Requests that failed because their object is archived, immutable or leased.",
            registry=registry,
        )
        Gauge(
            "promlake_object_store_up", "Whether the latest request worked.", registry=registry
        ).set_function(lambda: not self.is_failing)

    def get(self, key: str) -> bytes:
        return self.get_versioned(key)[0]

    def get_versioned(self, key: str) -> tuple[bytes, Version]:
        with self.request("get", key):
            found = self._small_store.get(key)
            version = {name: found.meta[name] for name in ("e_tag", "version") if found.meta[name]}
            content = bytes(found.bytes())
        self._bytes.labels("get").inc(len(content))
        return content, version

    def get_range(self, key: str, start: int, end: int, operation: str = "get_range") -> bytes:
        with self.request(operation, key):
            content = bytes(self._range_store.get_range(key, start=start, end=end))
        self._bytes.labels(operation).inc(len(content))
        return content

    def put(self, key: str, content: bytes) -> None:
        self._put(key, content, len(content), use_multipart=False)

    def create(self, key: str, content: bytes) -> None:
        self._put(key, content, len(content), mode="create")

    def update(self, key: str, content: bytes, version: Version) -> None:
        """For one thread at a time."""
        if self._folder is None:
            time.sleep(max(self._next_update_at - time.monotonic(), 0))
            try:
                self._put(key, content, len(content), mode=version)
            finally:
                self._next_update_at = time.monotonic() + self._seconds_between_updates
            return
        with _locked(self._folder / key):  # The library cannot compare versions in a folder.
            with suppress(FileNotFoundError):
                if self.get_versioned(key)[1] == version:
                    self.put(key, content)
                    return
            raise LostRaceError

    def upload(self, key: str, path: Path, checksum: int, checkpoint: Callable[[], None]) -> None:
        """Returns once the object has been read back whole, with this CRC-32. `checkpoint` may stop it."""

        def pieces() -> Iterator[bytes]:
            while piece := file.read(PIECE_BYTES):
                checkpoint()
                yield piece

        with path.open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            if self._holds(key, size_bytes, checksum, checkpoint):  # From an attempt that was cut short.
                return
            parts = {"chunk_size": PIECE_BYTES, "max_concurrency": 2}
            self._put(key, pieces(), size_bytes, use_multipart=size_bytes > PIECE_BYTES, **parts)
        if not self._holds(key, size_bytes, checksum, checkpoint):
            raise BucketError(f"{self.url}/{key} differs from what was uploaded. Check the object store.")

    def move(self, source: str, target: str, checkpoint: Callable[[], None]) -> None:
        """Azure may answer before it has copied, and the target is empty until then."""
        if self._folder is not None:
            with suppress(FileNotFoundError), self.request("move", source):
                self._store.rename(source, target)
            return
        if (size_bytes := self._size_bytes("move", source)) is None:
            return
        if self._size_bytes("move", target) != size_bytes:
            with suppress(FileNotFoundError), self.request("move", source):
                self._store.copy(source, target)
            deadline = time.monotonic() + COPY_WAIT_SECONDS
            while self._size_bytes("move", target) != size_bytes:
                if time.monotonic() > deadline:
                    raise BucketError(f"The object store has not finished copying {self.url}/{source}.")
                checkpoint()
                time.sleep(0.2)
        self.delete(source)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self.request("delete", key):
            self._store.delete(key)

    def keys(self, folder: str) -> list[str]:
        with self.request("list", folder):
            pages = self._small_store.list(folder, chunk_size=1000)
            return [entry["path"] for page in pages for entry in page]

    def folders(self, folder: str) -> list[str]:
        with self.request("list", folder):
            listed = self._small_store.list_with_delimiter(folder)["common_prefixes"]
        return sorted(name.rpartition("/")[2] for name in listed)

    def _size_bytes(self, operation: str, key: str) -> int | None:
        with suppress(FileNotFoundError), self.request(operation, key):
            return self._store.head(key)["size"]
        return None

    def _holds(self, key: str, size_bytes: int, checksum: int, checkpoint: Callable[[], None]) -> bool:
        if self._size_bytes("verify", key) != size_bytes:
            return False
        try:
            found = 0
            for start in range(0, size_bytes, PIECE_BYTES):
                checkpoint()
                piece = self.get_range(key, start, min(start + PIECE_BYTES, size_bytes), "verify")
                found = zlib.crc32(piece, found)
            return found == checksum
        except FileNotFoundError:
            return False

    def _put(self, key: str, content: Any, size_bytes: int, **options: Any) -> None:
        try:
            with self.request("put", key):
                (self._small_store if "mode" in options else self._store).put(key, content, **options)
                if self._folder:  # The library does not wait for the disk.
                    for relative in (Path(key), *Path(key).parents):
                        durable.sync(self._folder / relative)
        except FileNotFoundError:
            raise BucketError(f"Cannot write to {self.url}: there is no such bucket. Create it.") from None
        self._bytes.labels("put").inc(size_bytes)

    @contextmanager
    def request(self, operation: str, key: str) -> Iterator[None]:
        """Every call to the library is inside this, which counts it and translates its errors."""
        self._requests.labels(operation).inc()
        started = time.monotonic()
        if operation in _BULK_OPERATIONS and self.is_failing and started < self._avoided_until:
            raise self._failure(operation, key, f"it has stopped answering ({self._last_fault})")
        try:
            self._require_folder()
            try:
                yield
            finally:
                self._require_folder()
        except (FileNotFoundError, self._errors.NotFoundError):
            self.is_failing, self._avoided_until = False, 0.0
            raise FileNotFoundError(f"{self.url}/{key}") from None
        except (self._errors.AlreadyExistsError, self._errors.PreconditionError) as error:
            fault = fault_of(error)
            if operation == "put" and fault.is_lost_race:
                raise LostRaceError from None
            self._refusals.inc()  # The fault is this object's, and the rest of the bucket works.
            raise self._failure(operation, key, fault.text) from None
        except (self._errors.BaseError, OSError) as error:
            self.is_failing, self._last_fault = True, fault_of(error).text
            if time.monotonic() - started >= HANG_SECONDS:
                self._avoided_until = time.monotonic() + AVOID_SECONDS
            raise self._failure(operation, key, fault_of(error).text) from None
        self.is_failing, self._avoided_until = False, 0.0

    def _failure(self, operation: str, key: str, cause: str) -> BucketError:
        self._failures.labels(operation).inc()
        return BucketError(f"The object store failed on {self.url}/{key}: {cause}", _RETRY_AFTER_SECONDS)

    def _require_folder(self) -> None:
        """Where a mount has gone, the library would make the folder anew, and upload into that."""
        if self._folder is not None:
            if (self._folder / MARKER).exists():
                self._was_marked = True
            elif self._was_marked:
                raise OSError(f"the folder or its {MARKER} has gone. Check that it is mounted.")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Never waits, since the holder may be paused. It does nothing where folders cannot be locked."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BucketError(f"Another server is writing {path}. Give each its own --writer-id.") from None
        except OSError:
            pass
        yield


def _options(scheme: str, settings: BucketSettings, timeouts: dict[str, str]) -> dict[str, Any]:
    prefix = _VARIABLE_PREFIXES.get(scheme, "AZURE_")
    config = {name.lower(): value for name, value in settings.object_store_options.items()}
    given = {name.lower(): value for name, value in os.environ.items() if name.startswith(prefix)} | config
    example = missing_credentials(scheme, config)
    if example and not settings.object_store_instance_credentials:
        raise DataDirectoryError(
            f"There are no credentials for {settings.object_store}. Set {example} or, to use those of this "
            "cloud machine, PROMLAKE_OBJECT_STORE_INSTANCE_CREDENTIALS=true."
        )
    is_plain = any("endpoint" in name and value.startswith("http://") for name, value in given.items())
    client_options = timeouts | {"allow_http": is_plain}
    for name in ("allow_http", "proxy_url", *_TIMEOUTS):
        if name in config:
            client_options[name] = config.pop(name)
    return {"config": config, "client_options": client_options, "retry_config": RETRIES}
