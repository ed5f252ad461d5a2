"""A query node's files for one query: each writer's open hours from that writer, the rest from the bucket."""

import secrets
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

import numpy as np

from promlake.common.errors import IncompleteAnswerError, PromlakeError
from promlake.common.prefetch import awaited
from promlake.common.units import HOUR_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.tables import Table
from promlake.query.sql.files.listing import ListedFile, Listing, missing_file
from promlake.query.sql.files.snapshot import Partition
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.query_node.writer_status import WriterView
from promlake.storage.catalog.manifest_outline import KeyRange, may_share_rows
from promlake.storage.catalog.tombstones import tombstone_entries
from promlake.storage.parquet.checked_file import Expected

from .leases import IDLE_SECONDS
from .tier_listing import part_objects, series_objects

_END_SECONDS = 2.0
RENEW_SECONDS = IDLE_SECONDS / 8
# Each part of an answer: the paths of the sealed files, and those of the unsealed.
_Files = tuple[list[str], list[str]]


class MergedListing(Listing):
    """It asks nobody anything until it is used."""

    QUESTIONS = ("writers", "hours", "series", "series_days", "metadata")

    def __init__(self, store: MergedStore) -> None:
        super().__init__()
        self._store = store
        self._lease = secrets.token_hex(12)
        self._opening: dict[str, Future[Message]] = {}
        self._renewed_at = time.monotonic()

    def ask(self, method: str, *arguments: Any) -> Any:
        """A long query may spend minutes in the bucket before it comes to a writer's files."""
        if time.monotonic() - self._renewed_at > RENEW_SECONDS:
            self._renewed_at = time.monotonic()
            for name, opening in list(self._opening.items()):
                if opening.done():
                    self._client(name).start("sql/ask", self._message(call=["warnings"]))
        return super().ask(method, *arguments)

    def close(self) -> None:
        for name, opening in self._opening.items():
            opening.add_done_callback(partial(self._end_lease, self._client(name)))

    def writers(self) -> list[tuple[str, str | None, list]]:
        """As in PromQL, an HA pair ranks where its first writer does."""
        if not self._views:
            self._warnings += self._store.writers.warnings_for([], MIN_TIME_MS, MAX_TIME_MS)
        pairings = [view.pairing for view in self._views.values()]
        ranked = sorted(self._views.values(), key=lambda view: pairings.index(view.pairing))
        return [(view.name, view.group, tombstone_entries(view.tombstones)) for view in ranked]

    def metadata(self) -> list[tuple[str, ...]]:
        with self._store.reader(self._checkpoint) as reader:
            entries = sorted(reader.metadata().items())
            self._warnings += reader.warnings
        return [(metric, *fields) for metric, fields in entries]

    def hours(self, name: str, table: str, first_hour: int, stop_hour: int) -> list[tuple[int, list, list]]:
        view, wanted = self._views[name], range(first_hour, stop_hour)
        self._prepare(wanted)
        opened = {hour for hour in _open_hours(view) if hour in wanted}
        found: dict[int, _Files] = {}
        for day in view.days:
            of_day = range(max(day * 24, first_hour), min(day * 24 + 24, stop_hour))
            closed = {hour for hour in of_day if hour not in opened}
            for hour in closed:
                if parts := view.manifest(day).parts_of(Table(table), hour):
                    paths = self._in_bucket(name, part_objects(parts))
                    ranges = [KeyRange(p.first_key, p.last_key, p.location.level, p.checksum) for p in parts]
                    found[hour] = astuple(Partition.of(paths, may_share_rows(ranges), []))
        if opened:
            for hour, *files in self._ask_writer(name, "hours", table, sorted(opened)):
                found[hour] = self._at_writer(name, *files)
            # `_prepare` has told of the published gaps, leaving out those that a partner fills.
            self._warnings += [text for text in self._ask_writer(name, "warnings") if text not in view.gaps]
        return [(hour, *files) for hour, files in sorted(found.items())]

    def series(self, name: str, day: int) -> _Files:
        view = self._views[name]
        # Even for closed hours: a shared series may take its id from a writer that has not uploaded it yet.
        if len(self._views) > 1:
            self._open_leases(range(day * 24, day * 24 + 24))
        if name in self._opening and any(hour // 24 == day for hour in view.open_hours):
            return self._at_writer(name, *self._ask_writer(name, "series", day))
        published = view.files.published(day)
        paths = self._in_bucket(name, series_objects(published))
        may_repeat = any(file.checksum is None for file in published.manifest.series)
        return astuple(Partition.of(paths, may_repeat, []))

    def series_days(self, name: str, first_day: int, stop_day: int) -> list[int]:
        view = self._views[name]
        self._prepare(range(first_day * 24, stop_day * 24))
        days = view.days | {hour // 24 for hour in _open_hours(view)}
        return [day for day in days if first_day <= day < stop_day]

    @cached_property
    def _views(self) -> dict[str, WriterView]:
        return {view.name: view for view in self._store.writers.poll(self._checkpoint)}

    def _prepare(self, hours: range) -> None:
        views = list(self._views.values())
        self._warnings += self._store.writers.warnings_for(
            views, hours.start * HOUR_MS, hours.stop * HOUR_MS - 1
        )
        self._open_leases(hours)

    def _open_leases(self, hours: range) -> None:
        """All the writers that are concerned copy their logs at the same time."""
        for view in self._views.values():
            if view.name not in self._opening and any(hour in hours for hour in _open_hours(view)):
                self._opening[view.name] = self._client(view.name).start("sql/open", self._message())

    def _ask_writer(self, name: str, *call: Any) -> Any:
        awaited(self._opening[name], self._checkpoint)
        reply = self._client(name).ask("sql/ask", self._message(call=call), self._checkpoint)
        if "missing" in reply.header:
            raise missing_file(f"{reply.header['missing']} at {self._client(name)}")
        if "damage" in reply.header:
            raise IncompleteAnswerError(f"At {self._client(name)}: {reply.header['damage']}")
        return reply.numbers("content", np.uint8).tobytes() if call[0] == "read" else reply.header["answer"]

    def _at_writer(self, name: str, sealed: list, unsealed: list) -> _Files:
        def path_of(key: str, size_bytes: int) -> str:
            read = partial(self._ask_writer, name, "read", key)
            # DuckDB may remember a path, and the keys of unsealed files are only unique within a lease.
            return self._list(name, f"{self._lease}/{key}", ListedFile(size_bytes, read))

        return [path_of(*file) for file in sealed], [path_of(*file) for file in unsealed]

    def _in_bucket(self, name: str, objects: dict[str, Expected]) -> list[str]:
        return [self._list_object(lambda: self._store.objects, name, *one) for one in objects.items()]

    def _client(self, name: str) -> WriterClient:
        client = self._views[name].client
        assert client is not None
        return client

    def _message(self, **header: Any) -> Message:
        return Message({"lease": self._lease, **header})

    def _end_lease(self, client: WriterClient, opening: Future[Message]) -> None:
        with suppress(PromlakeError):  # It then runs out.
            client.call("sql/end", self._message(), _END_SECONDS)


def _open_hours(view: WriterView) -> tuple[int, ...]:
    """Of a writer that is down, there is only what it has uploaded."""
    return view.open_hours if view.client is not None else ()
