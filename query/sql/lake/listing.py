"""The files that one query may read from elsewhere: only those that it was told of, from manifests."""

import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ....storage.errors import BadInputError, QueryCancelledError
from ..sources import REMOTE
from .channel import missing_file
from .remote_file import MAX_READ_BYTES


class ListedFile(NamedTuple):
    """`read` takes a start and an end."""

    size_bytes: int
    read: Callable[[int, int], bytes]


def remote_path(writer_id: str, key: str) -> str:
    return f"{REMOTE}{writer_id}/{key}"


class Listing:
    """Thread-safe through `ask`. Its arguments may come from a confined process. Answers suit JSON."""

    QUESTIONS: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._files: dict[str, ListedFile] = {}
        self._warnings: list[str] = []
        self._lock = threading.Lock()
        self._is_cancelled = False

    def ask(self, method: str, *arguments: Any) -> Any:
        if method == "read":
            return self._read(*arguments)
        if method == "size":
            return self._file(*arguments).size_bytes
        if method not in ("warnings", *self.QUESTIONS):
            raise BadInputError(f"there is no question {str(method)[:100]!r} about files")
        with self._lock:
            self._checkpoint()
            return getattr(self, method)(*arguments)

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._warnings))

    def lists(self, path: str) -> bool:
        return path in self._files

    def cancel(self) -> None:
        self._is_cancelled = True

    def close(self) -> None:
        """Give back whatever is held."""

    def _checkpoint(self) -> None:
        if self._is_cancelled:
            raise QueryCancelledError("the query has ended")

    def _list(self, writer_id: str, key: str, file: ListedFile) -> str:
        path = remote_path(writer_id, key)
        self._files[path] = file
        return path

    def _file(self, path: str) -> ListedFile:
        if path not in self._files:
            raise missing_file(path)
        return self._files[path]

    def _read(self, path: str, start: int, end: int) -> bytes:
        file = self._file(path)
        if not 0 <= start < end <= min(file.size_bytes, start + MAX_READ_BYTES):
            raise BadInputError(f"bytes {start} to {end} are not a range of {path} that can be read at once")
        try:
            content = file.read(start, end)
        except FileNotFoundError:
            raise missing_file(path) from None
        if len(content) != end - start:
            raise missing_file(path)
        return content
