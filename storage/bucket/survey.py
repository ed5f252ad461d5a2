"""Which writers a bucket has, and how each stands now."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from promlake.common.errors import DamagedFileError
from promlake.common.units import MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.storage.catalog.damage import Finding
from promlake.storage.catalog.manifest import Manifest
from promlake.storage.catalog.tombstones import Tombstone
from promlake.storage.head.changes import Changes

from . import claim, keys
from .bucket import Bucket, BucketError
from .documents import IN_FLIGHT_MS, WriterDocument
from .gaps import Span, shared, spans_of_hours
from .messages import Message
from .published_files import PublishedFiles
from .writer_client import Connections, WriterClient, WriterError

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0


class Standing(NamedTuple):
    """`fault` says why the writer itself could not be asked. The document is then the bucket's."""

    document: WriterDocument
    client: WriterClient | None
    fault: str | None = None


@dataclass(frozen=True)
class WriterView:
    standing: Standing
    files: PublishedFiles

    @property
    def name(self) -> str:
        return self.standing.document.writer_id

    @property
    def group(self) -> str | None:
        return self.standing.document.group

    @property
    def pairing(self) -> tuple[bool, str]:
        """The same for the writers of an HA pair, and for no others."""
        return self.group is None, self.group or self.name

    @property
    def client(self) -> WriterClient | None:
        return self.standing.client

    @property
    def open_hours(self) -> tuple[int, ...]:
        return self.standing.document.open_hours

    @property
    def tombstones(self) -> list[Tombstone]:
        return [tombstone for tombstone in self.standing.document.tombstones if not tombstone.applied]

    @property
    def days(self) -> frozenset[int]:
        return self.files.days

    def manifest(self, day: int) -> Manifest:
        return self.files.manifest(day)

    @property
    def is_retired(self) -> bool:
        return self.client is None and not self.standing.fault

    @property
    def gaps(self) -> dict[str, Span]:
        """What it has lost, by the warning that it gives of that itself."""
        return {Finding(*gap).warning(): (gap.start_ms, gap.end_ms) for gap in self.standing.document.gaps}

    @property
    def unread(self) -> list[Span]:
        """If it cannot be asked, the times for which it may have more than the bucket."""
        if self.client is not None:
            return []
        document = self.standing.document
        horizon_ms = min(document.horizon_ms, document.written_ms - IN_FLIGHT_MS)
        return [*spans_of_hours(document.open_hours), (horizon_ms, MAX_TIME_MS)]

    def outage(self, start_ms: int, end_ms: int) -> str | None:
        """Why samples in this range may be missing, if they may."""
        return self.standing.fault if shared(self.unread, [(start_ms, end_ms)]) else None


class Watch:
    """Asks one writer for its standing, and notes in `changes` what it has stored since it was last asked."""

    def __init__(self, name: str, bucket: Bucket, connections: Connections, changes: Changes) -> None:
        self.name = name
        self.latest: Standing | None = None
        self._bucket = bucket
        self._connections = connections
        self._changes = changes
        self._lock = threading.Lock()
        self._seen: tuple[str, int] = ("", 0)  # The writer's session, and its count of changes.
        self._retry: Future[Standing] | None = None

    def start_asking(self, *, is_retired: bool) -> Future[Standing]:
        """While a writer is down, requests share one attempt, so that a dead host ties up one thread."""
        with self._lock:
            if self._retry is not None and not self._retry.done():
                return self._retry
            asking = self._connections.pool.submit(self._look_up if is_retired else self._ask)
            self._retry = asking if self.latest is not None and self.latest.fault else None
            return asking

    def _look_up(self) -> Standing:
        """It hardly changes, so queries that need no object go on while the bucket is away."""
        if self.latest is not None and self._bucket.is_failing:
            return self.latest
        return self._record(Standing(self._read_document(), None), ("", 0), MAX_TIME_MS)

    def _ask(self) -> Standing:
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
        return self._record(Standing(document, None, fault), ("", 0), MAX_TIME_MS)

    def _successor_of(self, standing: Standing) -> Standing:
        """A writer that is cut off from the bucket is told here that another has taken its name."""
        own = standing.document
        if now_ms() - own.written_ms > claim.HEARTBEAT_SECONDS * 2000 and not self._bucket.is_failing:
            with suppress(BucketError, WriterError):
                found = self._read_document()
                if found.session != own.session and found.url != own.url:
                    successor = self._ask_at(found.url)
                    if standing.client is not None and successor.document.session == found.session:
                        notice = Message({"session": own.session, "successor_url": found.url})
                        standing.client.start("replaced", notice)
                    return successor
        return standing

    def _ask_at(self, url: str) -> Standing:
        client = WriterClient(self._connections, self.name, url)
        session, count = self._seen
        status = client.call("status", Message({"session": session, "count": count}), _STATUS_SECONDS).header
        document = WriterDocument.from_body(status["document"])
        standing = Standing(document, client)
        return self._record(standing, (document.session, status["count"]), status["earliest_changed_ms"])

    def _record(self, standing: Standing, seen: tuple[str, int], earliest_changed_ms: int) -> Standing:
        with self._lock:
            before = self.latest
            is_same_session = before is not None and seen[0] == self._seen[0]
            if (
                before is None
                or not is_same_session
                or (not seen[0] and before.document != standing.document)
            ):
                earliest_changed_ms = MIN_TIME_MS
            if earliest_changed_ms < MAX_TIME_MS:
                self._changes.note(earliest_changed_ms)
            self._seen = max(seen, self._seen) if is_same_session else seen
            self.latest = standing
        if standing.fault and not (before and before.fault):
            logger.warning("Queries lack what is not yet uploaded, since %s", standing.fault)
        elif before and before.fault and not standing.fault:
            logger.info("The writer %r answers again", self.name)
        return standing

    def _read_document(self) -> WriterDocument:
        key = keys.writer_key(self.name)
        try:
            return WriterDocument.decode(self._bucket.get(key), key)
        except (FileNotFoundError, DamagedFileError):
            raise BucketError(f"{self._bucket.url}/{key} is missing or damaged. Restore it.") from None
