"""What a connection of `connect` holds between queries: a snapshot for each of its cursors."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from promlake.common.errors import BadInputError
from promlake.common.units import MIB
from promlake.storage.bucket.query_node.query_directory import refuse_query_directory
from promlake.storage.layout import Layout

from .bucket.merged_snapshot import MergedSnapshot
from .files.directory_snapshot import DirectorySnapshot
from .files.listing import Listing, missing_file
from .files.snapshot import Snapshot

if TYPE_CHECKING:
    from promlake.storage.bucket.settings import BucketSettings

# A snapshot lasts until its cursor's next query. Nothing tells of a closed cursor, so the oldest go.
_MAX_SNAPSHOTS = 16
_FILES_HELD_BY_A_SNAPSHOT = 32
# It is in TMPDIR, and so smaller than a server's.
_DEFAULT_CACHE_BYTES = 256 * MIB


class _Held(NamedTuple):
    query: str
    snapshot: Snapshot
    listing: Listing | None

    def close(self) -> None:
        self.snapshot.close()
        if self.listing is not None:
            self.listing.close()


class CursorSnapshots:
    """All is freed with the connection."""

    def __init__(self, location: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        is_bucket = isinstance(location, str) and "://" in location
        self._directory = None if is_bucket else Path(location).resolve()
        self._by_cursor: dict[int, _Held] = {}
        self.scratch = tempfile.mkdtemp(prefix="promlake-sql-")
        resources = ExitStack()
        resources.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        weakref.finalize(self, _free, self._by_cursor, resources, os.getpid())
        self._new_listing: Callable[[], Listing] | None = None
        if self._directory is None:
            self._new_listing = _lake_listings(str(location), settings, self.scratch, resources)
            return
        layout = Layout(self._directory)
        layout.require_readable()
        refuse_query_directory(self._directory)
        if layout.attachment.exists():
            self._new_listing = _tier_listings(layout, settings, self.scratch, resources)

    def current(self, cursor: int, query: str) -> Snapshot:
        if query and cursor in self._by_cursor and self._by_cursor[cursor].query != query:
            held = self._by_cursor.pop(cursor)
            if held.snapshot.renew():
                self._by_cursor[cursor] = held._replace(query=query)
            else:
                held.close()
        if cursor not in self._by_cursor:
            if len(self._by_cursor) == _MAX_SNAPSHOTS:
                self._by_cursor.pop(next(iter(self._by_cursor))).close()
            self._by_cursor[cursor] = self._open(query)
        return self._by_cursor[cursor].snapshot

    def ask_about(self, method: str, path: str, *arguments: int) -> Any:
        """For DuckDB's threads, which do not say whose query they serve."""
        for held in reversed(list(self._by_cursor.values())):
            with suppress(FileNotFoundError):  # Another cursor may still hold the file.
                if isinstance(held.snapshot, DirectorySnapshot) and held.snapshot.lists(path):
                    return held.snapshot.ask(method, path, *arguments)
                if held.listing is not None and held.listing.lists(path):
                    return held.listing.ask(method, path, *arguments)
        raise missing_file(path)

    def _open(self, query: str) -> _Held:
        listing = self._new_listing() if self._new_listing else None
        ask = listing.ask if listing else None
        if self._directory is None:
            assert ask is not None
            return _Held(query, MergedSnapshot(ask), listing)
        snapshot = DirectorySnapshot(self._directory, self.scratch, _FILES_HELD_BY_A_SNAPSHOT, ask)
        return _Held(query, snapshot, listing)


def _free(by_cursor: dict[int, _Held], resources: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # Not from a forked child.
        with resources:
            for held in by_cursor.values():
                held.close()


def _lake_listings(
    url: str, given: Mapping[str, Any], scratch: str, resources: ExitStack
) -> Callable[[], Listing]:
    settings = _lake_settings(url, {**given, "role": "query"})
    from promlake.storage.bucket.query_node.merged_store import MergedStore

    from .bucket.merged_listing import MergedListing

    lake = resources.enter_context(closing(MergedStore(settings, Path(scratch, "lake"))))
    return functools.partial(MergedListing, lake)


def _tier_listings(
    layout: Layout, given: Mapping[str, Any], scratch: str, resources: ExitStack
) -> Callable[[], Listing]:
    from promlake.storage.bucket.object_store.bucket import Bucket
    from promlake.storage.bucket.object_store.documents import Attachment
    from promlake.storage.bucket.object_store.object_cache import ObjectCache

    from .bucket.tier_listing import TierListing

    attachment = Attachment.read(layout)
    assert attachment is not None
    settings = _lake_settings(attachment.url, {"object_store_options": attachment.options, **given})

    @functools.cache
    def objects() -> ObjectCache:
        cache = Path(scratch, "cache")
        return resources.enter_context(
            closing(ObjectCache(Bucket(settings), cache, settings.object_cache_size))
        )

    return functools.partial(TierListing, layout.root, attachment.writer_id, objects)


def _lake_settings(url: str, given: Mapping[str, Any]) -> BucketSettings:
    from pydantic import ValidationError

    from promlake.storage.bucket.settings import BucketSettings

    try:
        return BucketSettings.model_validate(
            {"object_cache_size": _DEFAULT_CACHE_BYTES, **given, "object_store": url}
        )
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, one['loc']))}: {one['msg'].removeprefix('Value error, ')}"
            for one in error.errors()
        )
        raise BadInputError("; ".join(problems)) from None
