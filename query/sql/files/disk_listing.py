"""The files that one query reads from this machine's disk."""

import itertools
import os
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

from promlake.common.errors import DamagedFileError, IncompleteAnswerError
from promlake.storage.parquet.checked_file import CheckedFile, Expected

from .listing import ListedFile, Listing, missing_file

# What starts these paths, in place of a writer's name, which cannot start so.
_HERE = "@"
_STAND_IN_BYTES = 1024
_REMEDY = "Run `promlake check`, or leave out its hours."
_serials = itertools.count()


class DiskListing(Listing):
    """Each `folder` is laid out as `date=…/hour=…`, which DuckDB reads as columns."""

    def __init__(self) -> None:
        super().__init__()
        self._open_files = ExitStack()

    def close(self) -> None:
        self._files.clear()
        self._open_files.close()

    def stored(self, folder: str, name: str, path: str, manifest: dict[str, Expected], hold: bool) -> str:
        """`name` is the file's path within the data directory. A held file outlives a rewrite."""
        size_bytes = os.stat(path).st_size  # Raises FileNotFoundError, also for a file of the manifest.
        expected = manifest.get(os.path.basename(name), Expected(0))
        expected = expected._replace(size_bytes=expected.size_bytes or size_bytes)
        if hold:
            source = partial(_read_open, self._open_files.enter_context(open(path, "rb", buffering=0)))  # noqa: SIM115
        else:
            source = partial(_read_path, path)
        checked = CheckedFile(f"The file {name}", expected, self._footers)

        def read(start: int, end: int) -> bytes:
            try:
                return checked.read(source, start, end)
            except DamagedFileError as error:
                raise IncompleteAnswerError(f"{error}. {_REMEDY}") from None
            except (FileNotFoundError, PermissionError):
                raise
            except OSError as error:
                raise IncompleteAnswerError(f"The file {name} cannot be read: {error}. {_REMEDY}") from None

        # DuckDB remembers a footer by its path, and a series file that is restored keeps its name.
        version = f"{_HERE}{expected.size_bytes}"
        return self._list(version, f"{folder}/{os.path.basename(name)}", ListedFile(checked.size_bytes, read))

    def copied(self, folder: str, path: str) -> str:
        """A file that this query wrote."""
        file = ListedFile(os.stat(path).st_size, partial(_read_path, path))
        return self._list(_HERE, f"{folder}/{next(_serials)}.parquet", file)

    def lost(self, folder: str, explanation: str) -> str:
        """A stand-in that fails only the queries that open it."""

        def read(start: int, end: int) -> bytes:
            raise IncompleteAnswerError(explanation)

        return self._list(_HERE, f"{folder}/{next(_serials)}.parquet", ListedFile(_STAND_IN_BYTES, read))

    def missing(self, folder: str, name: str) -> str:
        return self.lost(folder, f"The file {name} is missing. {_REMEDY}")


def _read_open(file: BinaryIO, start: int, end: int) -> bytes:
    try:
        return os.pread(file.fileno(), end - start, start)
    except ValueError:  # Its snapshot has been closed.
        raise missing_file(file.name) from None


def _read_path(path: str, start: int, end: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return _read_open(file, start, end)
