"""A writer's hold on its name in a bucket.

Writers share nothing but the bucket. Each has a range of ids to itself, and rewrites its own document only if
that still names this process, so of two with one name the earlier finds out and stops. A heartbeat reads the
document, and seldom writes it: a server that wants the name marks the document, and a live writer unmarks it.
The lock guards `document`, and is held from reading it in the bucket to writing it back.
"""

import hashlib
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import orjson

from promlake.common import durable
from promlake.common.errors import DamagedFileError, DataDirectoryError, PromlakeError, RetryLaterError
from promlake.common.units import MINUTE_MS, now_ms
from promlake.storage.bucket.calls.messages import Message
from promlake.storage.bucket.calls.writer_client import WriterClient, WriterConnections
from promlake.storage.bucket.object_store import keys
from promlake.storage.bucket.object_store.bucket import Bucket, BucketError, LostRaceError, Version
from promlake.storage.bucket.object_store.documents import REFRESH_MS, Attachment, WriterDocument
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.catalog.state import ID_SLOTS
from promlake.storage.layout import FORMAT_VERSION, Layout

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
# How long a query node may go on without looking for new writers.
LISTING_SECONDS = 1.0
_SILENT_HEARTBEATS = 2.5
_ANSWER_SECONDS = 3.0
_SURELY_DEAD_AFTER_MS = REFRESH_MS + 2 * MINUTE_MS
# The options that hold no secret, which the data directory may remember.
_PUBLIC_OPTION = re.compile(
    r"(?i)\w*(endpoint|endpoint_url|base_url|region|account_name|allow_http|virtual_hosted_style_request)"
)


class Claim:
    """Thread-safe. `document` is what this process last wrote or, until it has joined, would have."""

    def __init__(self, bucket: Bucket, layout: Layout, settings: BucketSettings) -> None:
        self._bucket = bucket
        self._layout = layout
        self._settings = settings
        self._key = keys.writer_key(settings.writer_id)
        self._session = durable.unique_name()
        self._lock = threading.Lock()
        self.has_joined = False
        # When the bucket last showed that the name is ours.
        self.confirmed_ms = 0
        # Why this process may no longer take writes or change the bucket.
        self.refusal: str | None = None
        attachment = read_attachment(layout)
        if attachment is not None and attachment.writer_id != settings.writer_id:
            raise DataDirectoryError(
                f"{layout.root} belongs to the writer {attachment.writer_id!r}, not {settings.writer_id!r}. "
                "Correct --writer-id, or give this writer its own --data-dir."
            )
        self.attachment = attachment or self._attach()
        self.document = self._as_ours(
            WriterDocument(settings.writer_id, self.attachment.slot, manifests=self.attachment.manifests)
        )

    def join(self, expected: Mapping[int, str] | None = None) -> WriterDocument:
        """Take the name over, if it has the `expected` manifests, and return what it held."""
        bucket_id = read_bucket_id(self._bucket)
        if bucket_id is None and self._bucket.url == self.attachment.url:
            self._bucket.is_failing = True
            raise BucketError(
                f"{self._bucket.url}/{keys.MARKER} is missing. Check that the bucket is there, or mounted."
            )
        if bucket_id != self.attachment.bucket_id:
            raise DataDirectoryError(
                f"{self._layout.root} keeps its history in {self.attachment.url}, and {self._bucket.url} is "
                "not that bucket, or was emptied. Correct --object-store, or start with an empty --data-dir."
            )
        with self._lock:
            found, version = self._read()
            self._require_no_rollback(found, self.attachment.commits)
            if expected not in (None, found.manifests):
                raise DataDirectoryError(
                    f"{self._bucket.url} is ahead of {self._layout.root}. Restart this server to catch up."
                )
            is_elsewhere = found.place != self.document.place and found.url not in ("", self.document.url)
            if found.is_running and is_elsewhere and self._answers(found):
                raise self._in_use(found)
            if self._may_be_alive(found):
                version = self._wait_for_silence(found, version)
            _mark_format(self._bucket)
            self._write(self._as_ours(found), version)
            self.has_joined = True
        given = self._settings.object_store_options.items()
        options = {key: value for key, value in given if _PUBLIC_OPTION.fullmatch(key) and "@" not in value}
        if (self.attachment.url, self.attachment.options) != (self._bucket.url, options):
            self.remember(url=self._bucket.url, options=options)
        return found

    def update(self, change: Callable[[WriterDocument], WriterDocument]) -> None:
        """It fails if the name is no longer ours, also where there is nothing to write."""
        with self._lock:
            self.require_held()
            if not self.has_joined:
                raise BucketError(f"{self._bucket.url} has not been reachable since the start.")
            found, version = self._read()
            try:
                self._require_no_rollback(found, self.document.commits)
                if found.session != self._session:
                    raise self._in_use(found)
                changed, self.confirmed_ms = change(self.document), now_ms()
                if self._is_outdated(found) or changed.has_news_since(self.document):
                    self._write(changed, version)
            except DataDirectoryError as error:
                self.give_up(str(error))
            self.require_held()

    def remember(self, **changes: Any) -> None:
        attachment = replace(self.attachment, **changes)
        attachment.write(self._layout)
        self.attachment = attachment

    def give_up(self, reason: str) -> None:
        self.refusal = f"{reason} Until it is restarted, this server takes no writes."
        logger.error("%s", self.refusal)

    def yield_to(self, successor_url: str, session: str) -> None:
        """A query node has seen in the bucket that another server took the name from this `session`."""
        if session == self._session and self.refusal is None:
            self.give_up(str(self._in_use(replace(self.document, url=successor_url))))

    def require_held(self) -> None:
        if self.refusal is not None:
            raise RetryLaterError(self.refusal, HEARTBEAT_SECONDS)

    def _attach(self) -> Attachment:
        layout, name = self._layout, self._settings.writer_id
        marker = {"format": FORMAT_VERSION, "id": durable.unique_name()}
        if read_bucket_id(self._bucket) is None:
            with suppress(LostRaceError):
                self._bucket.create(keys.MARKER, orjson.dumps(marker))
        # Ids that were issued without a bucket are all in slot 0.
        has_data = bool(layout.stored_days() or durable.folder_bytes(layout.log))
        if name not in self._bucket.folders(keys.WRITERS):
            slot = self._take_slot(range(1) if has_data else range(1, ID_SLOTS))
            with suppress(LostRaceError):
                self._bucket.create(self._key, WriterDocument(name, slot, is_running=False).encode())
            time.sleep(LISTING_SECONDS)  # No query may then miss this writer's first samples.
        found, _ = self._read()
        if has_data and (found.manifests or found.slot):
            raise DataDirectoryError(
                f"{layout.root} has data of its own, and {self._bucket.url} already has a writer named "
                f"{name!r}. Choose another --writer-id, or start with an empty --data-dir."
            )
        attachment = Attachment(
            self._bucket.url, read_bucket_id(self._bucket) or "", name, found.slot, durable.unique_name()
        )
        attachment.write(layout)
        return attachment

    def _take_slot(self, slots: range) -> int:
        name = self._settings.writer_id.encode()
        for slot in slots:
            with suppress(LostRaceError):
                self._bucket.create(keys.slot_key(slot), name)
            if self._bucket.get(keys.slot_key(slot)) == name:
                return slot
        raise DataDirectoryError(
            f"{self._bucket.url} has its {ID_SLOTS - 1} writers. Use a retired one's name, or another prefix."
            if slots.start
            else f"{self._bucket.url} already took in a directory with data of its own, and their series "
            "ids could clash. Start with an empty --data-dir, and copy the data with `promlake import`."
        )

    def _require_no_rollback(self, found: WriterDocument, commits: int) -> None:
        if found.commits < commits:
            raise DataDirectoryError(
                f"{self._bucket.url} has been rolled back: it lacks uploads that {self._layout.root} made. "
                "Bring back its latest state or, to go on from the older one, start with an empty --data-dir."
            )

    def _answers(self, found: WriterDocument) -> bool:
        """One that is cut off from the bucket looks dead there, and still takes writes."""
        with closing(WriterConnections(self._settings)) as connections, suppress(PromlakeError):
            client = WriterClient(connections, found.writer_id, found.url)
            status = client.call("status", Message({}), _ANSWER_SECONDS).header
            return bool(status["document"]["place"] == found.place)
        return False

    def _is_outdated(self, found: WriterDocument) -> bool:
        """Also if it is not what was last written: a write that seemed to fail may have arrived."""
        is_fresh = 0 <= now_ms() - found.written_ms < REFRESH_MS
        return not is_fresh or found.encode() != self.document.encode()

    def _may_be_alive(self, found: WriterDocument) -> bool:
        """Not if it ran on this very directory, whose lock is now ours."""
        is_recent = now_ms() - found.written_ms < _SURELY_DEAD_AFTER_MS
        return found.is_running and is_recent and found.place != self.document.place

    def _wait_for_silence(self, found: WriterDocument, version: Version) -> Version:
        marked = replace(found, contender=self._session)
        with suppress(LostRaceError):  # The first look below then finds who won.
            self._bucket.update(self._key, marked.encode(), version)
        wait_seconds = _SILENT_HEARTBEATS * HEARTBEAT_SECONDS
        logger.info("Waiting %g s to see whether the writer at %s is still alive", wait_seconds, found.url)
        deadline = time.monotonic() + wait_seconds
        while True:
            latest, version = self._read()
            if latest != marked:
                raise self._in_use(latest)
            if time.monotonic() >= deadline:
                return version
            time.sleep(HEARTBEAT_SECONDS / 10)

    def _as_ours(self, document: WriterDocument) -> WriterDocument:
        root = self._layout.root
        place = f"{self.attachment.disk_id} {socket.gethostname()} {root} {root.stat().st_ino}"
        return replace(
            document,
            group=self._settings.writer_group,
            url=self._settings.advertise_url or "",
            session=self._session,
            place=hashlib.sha256(place.encode(errors="replace")).hexdigest()[:24],
            is_running=True,
            contender="",
        )

    def _read(self) -> tuple[WriterDocument, Version]:
        return read_writer_document(self._bucket, self._settings.writer_id)

    def _write(self, document: WriterDocument, version: Version) -> None:
        document = replace(document, written_ms=now_ms())
        try:
            self._bucket.update(self._key, document.encode(), version)
        except LostRaceError:
            found, _ = self._read()
            if found.session != self._session:
                raise self._in_use(found) from None
            raise BucketError(f"An earlier write to {self._key} arrived late.") from None
        self.document, self.confirmed_ms = document, document.written_ms

    def _in_use(self, other: WriterDocument) -> DataDirectoryError:
        return DataDirectoryError(
            f"Another server, at {other.url}, is running as the writer {other.writer_id!r} of "
            f"{self._bucket.url}. Stop one of the two, or give each its own --writer-id."
        )


def _mark_format(bucket: Bucket) -> None:
    """From here on older releases refuse the bucket. They would drop the rollups from its manifests."""
    if (marker := orjson.loads(bucket.get(keys.MARKER)))["format"] < FORMAT_VERSION:
        bucket.put(keys.MARKER, orjson.dumps(marker | {"format": FORMAT_VERSION}))


def read_attachment(layout: Layout) -> Attachment | None:
    try:
        return Attachment.read(layout)
    except DamagedFileError as error:
        raise DataDirectoryError(
            f"{error}. Restore it from a snapshot, or start with an empty --data-dir."
        ) from None


def read_writer_document(bucket: Bucket, writer_id: str) -> tuple[WriterDocument, Version]:
    key = keys.writer_key(writer_id)
    try:
        content, version = bucket.get_versioned(key)
        return WriterDocument.decode(content, f"{bucket.url}/{key}"), version
    except (FileNotFoundError, DamagedFileError):
        raise BucketError(
            f"{bucket.url}/{key} is missing or damaged. Check that the bucket is there, or restore it."
        ) from None


def read_bucket_id(bucket: Bucket) -> str | None:
    """None if no writer has used the bucket yet."""
    try:
        marker = orjson.loads(bucket.get(keys.MARKER))
        durable.require_known_version(f"The data in {bucket.url}", marker["format"], FORMAT_VERSION)
        return str(marker["id"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DataDirectoryError(
            f"{bucket.url}/{keys.MARKER} does not mark a promlake bucket. If that is a data directory, "
            "give --object-store another place."
        ) from None
