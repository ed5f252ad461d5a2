"""The backups of one data directory, in a folder or a bucket.

`promlake-backups.json` says whose they are. `files/` holds each version of each file once. A backup exists
from the moment that its list of files is in `backups/`, which is written last.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from promlake.common import durable
from promlake.common.background import StoppingError
from promlake.common.errors import BadInputError, DamagedFileError

from .folder import Folder

if TYPE_CHECKING:
    from promlake.storage.bucket.object_store.bucket import Bucket

FILES = "files"
_MARKER, _LISTS, _VERSION = "promlake-backups.json", "backups", 1
_LIST_KEY = re.compile(rf"{_LISTS}/([0-9]{{6}}-[0-9TZ]+)\.json")
_THREADS = 4
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Told the bytes of a file that is done, and of all that are to do.
Progress = Callable[[int, int], None]


class File(NamedTuple):
    """`path` starts in the data directory. A file with the same path, size and time is not read again."""

    path: str
    size_bytes: int
    modified_ns: int
    checksum: int

    @property
    def key(self) -> str:
        path = PurePosixPath(re.sub(r"[^\w./=-]", "_", self.path, flags=re.ASCII))
        return f"{FILES}/{path.with_stem(f'{path.stem}.{self.size_bytes}-{self.checksum:08x}')}"


class Backup(NamedTuple):
    """`name` is a rising number and the time. Even an empty folder can tell a start what was under way."""

    name: str
    files: list[File]
    empty_folders: list[str]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


class Archive:
    def __init__(self, objects: Folder | Bucket) -> None:
        self.objects = objects

    def source(self) -> str | None:
        """The id of the data directory, or None if nothing was ever backed up here."""
        try:
            return str(self._document(_MARKER, "backups")["source"])
        except FileNotFoundError:
            return None

    def claim(self, source: str) -> None:
        """Otherwise the empty directory that follows a lost disk would push out the backups of that disk."""
        url = self.objects.url
        if (found := self.source()) is None:
            if self.objects.keys(FILES) or self.objects.keys(_LISTS):
                raise BadInputError(f"{url} has other files in {FILES}/ or {_LISTS}/. Name an empty place.")
            self.objects.put(_MARKER, durable.encode_document("backups", _VERSION, {"source": source}))
        elif found != source:
            raise BadInputError(
                f"{url} holds the backups of another data directory. Use `promlake restore`, "
                "or give this directory a place of its own."
            )

    def names(self) -> list[str]:
        """The oldest first."""
        return sorted(found[1] for key in self.objects.keys(_LISTS) if (found := _LIST_KEY.fullmatch(key)))

    def read(self, name: str) -> Backup:
        body = self._document(_list_key(name), "backup")
        backup = Backup(name, [File(**entry) for entry in body["files"]], body["empty_folders"])
        for path in map(PurePosixPath, [*(file.path for file in backup.files), *backup.empty_folders]):
            if path.is_absolute() or ".." in path.parts:
                raise DamagedFileError(f"The backup {name} lists {path}, which is not in a data directory")
        return backup

    def write(self, backup: Backup) -> None:
        body = {"files": [file._asdict() for file in backup.files], "empty_folders": backup.empty_folders}
        self.objects.put(_list_key(backup.name), durable.encode_document("backup", _VERSION, body))

    def forget(self, name: str) -> None:
        self.objects.delete(_list_key(name))

    def _document(self, key: str, kind: str) -> dict[str, Any]:
        return durable.decode_document(self.objects.get(key), f"{self.objects.url}/{key}", kind, _VERSION)


def _list_key(name: str) -> str:
    return f"{_LISTS}/{name}.json"


def in_parallel(
    work: Callable[[_Item, Callable[[], None]], _Result], items: Iterable[_Item]
) -> list[_Result]:
    """`work` also gets a checkpoint, which raises once another has failed or the user has interrupted."""
    ended = threading.Event()

    def checkpoint() -> None:
        if ended.is_set():
            raise StoppingError

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            return list(pool.map(lambda item: work(item, checkpoint), items))
        finally:
            ended.set()
