"""What a query node knows of one writer, and how it finds that out."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient, WriterConnections, WriterError
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError
from promlake.storage.bucket.object_store.documents import IN_FLIGHT_MS, WriterDocument
from promlake.storage.bucket.object_store.gaps import Span, shared, spans_of_hours
from promlake.storage.bucket.writer import claim
from promlake.storage.catalog.damage import Finding
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.head.changes import Changes

from .published_files import PublishedFiles

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0


class WriterStatus(NamedTuple):
    """`fault` says why the writer itself could not be asked. The document is then the bucket's."""

    document: WriterDocument
    client: WriterClient | None
    fault: str | None = None


class WriterView(NamedTuple):
    """A `WriterStatus`, and the files that its document lists."""

    document: WriterDocument
    client: WriterClient | None
    fault: str | None
    files: PublishedFiles

    @property
    def name(self) -> str:
        return self.document.writer_id

    @property
    def group(self) -> str | None:
        return self.document.group

    @property
    def pairing(self) -> tuple[bool, str]:
        """The same for the writers of an HA pair, and for no others."""
        return self.group is None, self.group or self.name

    @property
    def open_hours(self) -> tuple[int, ...]:
        return self.document.open_hours

    @property
    def tombstones(self) -> list[Tombstone]:
        return [tombstone for tombstone in self.document.tombstones if not tombstone.applied]

    @property
    def days(self) -> frozenset[int]:
        return self.files.days

    def manifest(self, day: int) -> Manifest:
        return self.files.manifest(day)

    @property
    def is_retired(self) -> bool:
        return self.client is None and not self.fault

    @property
    def gaps(self) -> dict[str, Span]:
        """What it has lost, by the warning that it gives of that itself."""
        return {Finding(*gap).warning(): (gap.start_ms, gap.end_ms) for gap in self.document.gaps}

    @property
    def unread(self) -> list[Span]:
        """If it cannot be asked, the times for which it may have more than the bucket."""
        if self.client is not None:
            return []
        horizon_ms = min(self.document.horizon_ms, self.document.written_ms - IN_FLIGHT_MS)
        return [*spans_of_hours(self.open_hours), (horizon_ms, MAX_TIME_MS)]

    def outage(self, start_ms: int, end_ms: int) -> str | None:
        """Why samples in this range may be missing, if they may."""
        return self.fault if shared(self.unread, [(start_ms, end_ms)]) else None


class WriterPoller:
    """Asks one writer for its status, and notes in `changes` what it has stored since it was last asked."""

    def __init__(self, name: str, bucket: Bucket, connections: WriterConnections, changes: Changes) -> None:
        self.name = name
        self.latest: WriterStatus | None = None
        self._bucket = bucket
        self._connections = connections
        self._changes = changes
        self._lock = threading.Lock()
        self._seen: tuple[str, int] = ("", 0)  # The writer's session, and its count of changes.
        self._retry: Future[WriterStatus] | None = None

    def start_asking(self, *, is_retired: bool) -> Future[WriterStatus]:
        """While a writer is down, requests share one attempt, so that a dead host ties up one thread."""
        with self._lock:
            if self._retry is not None and not self._retry.done():
                return self._retry
            asking = self._connections.pool.submit(self._look_up if is_retired else self._ask)
            self._retry = asking if self.latest is not None and self.latest.fault else None
            return asking

    def _look_up(self) -> WriterStatus:
        """A retired writer's document hardly changes, so the last one serves while the bucket is away."""
        if self.latest is not None and self._bucket.is_failing:
            return self.latest
        return self._record(WriterStatus(self._read_document(), None), ("", 0), MAX_TIME_MS)

    def _ask(self) -> WriterStatus:
        document = self.latest.document if self.latest else self._read_document()
        try:
            return self._successor_of(self._ask_at(document.url))
        except WriterError as error:
            fault = str(error)
        url = document.url
        with suppress(BucketError):  # What was known of it will have to do.
            document = self._read_document()
        if document.url != url:
            with suppress(WriterError):
                return self._ask_at(document.url)
        return self._record(WriterStatus(document, None, fault), ("", 0), MAX_TIME_MS)

    def _successor_of(self, status: WriterStatus) -> WriterStatus:
        """A writer that is cut off from the bucket is told here that another has taken its name."""
        own = status.document
        if now_ms() - own.written_ms > claim.HEARTBEAT_SECONDS * 2000 and not self._bucket.is_failing:
            with suppress(BucketError, WriterError):
                found = self._read_document()
                if found.session != own.session and found.url != own.url:
                    successor = self._ask_at(found.url)
                    if status.client is not None and successor.document.session == found.session:
                        notice = Message({"session": own.session, "successor_url": found.url})
                        status.client.start("replaced", notice)
                    return successor
        return status

    def _ask_at(self, url: str) -> WriterStatus:
        client = WriterClient(self._connections, self.name, url)
        session, count = self._seen
        reply = client.call("status", Message({"session": session, "count": count}), _STATUS_SECONDS).header
        document = WriterDocument.from_body(reply["document"])
        status = WriterStatus(document, client)
        return self._record(status, (document.session, reply["count"]), reply["earliest_changed_ms"])

    def _record(self, status: WriterStatus, seen: tuple[str, int], earliest_changed_ms: int) -> WriterStatus:
        with self._lock:
            before = self.latest
            is_same_session = before is not None and seen[0] == self._seen[0]
            if before is None or not is_same_session or (not seen[0] and before.document != status.document):
                earliest_changed_ms = MIN_TIME_MS
            if earliest_changed_ms < MAX_TIME_MS:
                self._changes.note(earliest_changed_ms)
            self._seen = max(seen, self._seen) if is_same_session else seen
            self.latest = status
        if status.fault and not (before and before.fault):
            logger.warning("Queries lack what is not yet uploaded, since %s", status.fault)
        elif before and before.fault and not status.fault:
            logger.info("The writer %r answers again", self.name)
        return status

    def _read_document(self) -> WriterDocument:
        return claim.read_writer_document(self._bucket, self.name)[0]
