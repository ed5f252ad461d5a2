"""The files that one query may read: only those that it was told of, and only bytes that check out.

A listing owns the paths that it gave out, each with the way to read it. DuckDB's threads, and a confined
process through the server, call only `ask`. `_lock` guards the subclasses' questions; reads run without it.
"""

import errno
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from promlake.common.cache import Cache
from promlake.common.errors import BadInputError, DamagedFileError, IncompleteAnswerError, QueryCancelledError
from promlake.common.units import MIB
from promlake.storage.parquet.checked_file import CheckedFile, CheckedFooter, Expected
from promlake.storage.parquet.footers import ReadRange

from .remote_file import MAX_READ_BYTES
from .snapshot import REMOTE

if TYPE_CHECKING:
    from promlake.storage.bucket.object_store.object_cache import ObjectCache

_FOOTERS_BYTES = 16 * MIB


class ListedFile(NamedTuple):
    """`read` takes a start and an end."""

    size_bytes: int
    read: ReadRange


def missing_file(name: str) -> FileNotFoundError:
    """Worded so that the query is run again."""
    return FileNotFoundError(errno.ENOENT, "No such file or directory", name)


class Listing:
    """`QUESTIONS` names the further methods that `ask` may call. Their answers suit JSON."""

    QUESTIONS: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._files: dict[str, ListedFile] = {}
        self._footers: Cache[CheckedFooter] = Cache(_FOOTERS_BYTES)
        self._warnings: list[str] = []
        self._lock = threading.Lock()
        self._is_cancelled = False

    def ask(self, method: str, *arguments: Any) -> Any:
        if method == "read":
            return self._read(*arguments)
        if method == "size":
            return self._file(*arguments).size_bytes
        if method == "opens":
            return self._opens(*arguments)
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
        path = f"{REMOTE}{writer_id}/{key}"
        self._files[path] = file
        return path

    def _list_object(
        self, objects: Callable[[], "ObjectCache"], writer_id: str, key: str, expected: Expected
    ) -> str:
        checked = CheckedFile(f"The bucket's object {key}", expected, self._footers)

        def read(start: int, end: int) -> bytes:
            file = objects().file(writer_id, key)
            try:
                return checked.read(file.read_range, start, end)
            except DamagedFileError as error:
                objects().forget(file)  # Or the damage would outlast its repair.
                raise IncompleteAnswerError(
                    f"{error}. Restore it from the bucket's versions or a backup, or leave out its hour."
                ) from None

        return self._list(writer_id, key, ListedFile(checked.size_bytes, read))

    def _opens(self, path: str) -> bool:
        """False if it is lost or its footer is damaged. One that was merely replaced raises."""
        try:
            size_bytes = self._file(path).size_bytes
            self._read(path, size_bytes - 1, size_bytes)
        except IncompleteAnswerError:
            return False
        return True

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
