"""The store: one data directory, open for writing and reading. This is what the rest of promlake calls.

`maintenance/components.py` connects its parts, and `maintenance/schedule.py` runs its background work.
To read a directory without owning it, use `directory_reader.py`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry

from promlake.common.background import StoppingError
from promlake.common.errors import BadInputError, DataDirectoryError, PromlakeError, RetryLaterError
from promlake.model.batch import WriteBatch, WriteResult
from promlake.model.matchers import Selector

from .bucket.settings import BucketSettings
from .catalog.file_source import FileSource
from .layout import Layout
from .maintenance import schedule
from .maintenance.components import Components
from .metrics import StorageMetrics
from .read.stored_reader import StoredReader
from .settings import StoreSettings
from .write.registrar import LimitUse

if TYPE_CHECKING:
    from .bucket.writer.link import BucketLink

_LEAST_CACHE_SHARE = 0.25


class Store:
    """Opening it locks the directory and recovers from any crash. All methods are thread-safe.

    Without `background`, nothing is flushed, merged, repaired or expired unless asked for.
    """

    def __init__(
        self,
        directory: Path,
        settings: StoreSettings | None = None,
        registry: CollectorRegistry | None = None,
        *,
        parse_selector: Callable[[str], Selector] | None = None,
        lake: BucketSettings | None = None,
        background: bool = True,
    ) -> None:
        self.directory = Path(directory).absolute()
        self.bucket_link: BucketLink | None = None
        settings = settings or StoreSettings()
        layout, metrics = Layout(self.directory), StorageMetrics(registry)
        with ExitStack() as closing:
            closing.callback(os.close, layout.claim())
            try:
                if layout.attachment.exists() or (lake is not None and lake.object_store is not None):
                    from .bucket.writer.link import BucketLink  # Slow to import.

                    self.bucket_link = BucketLink(layout, lake or BucketSettings(), registry)
                    self.components = self.bucket_link.open(settings, metrics, parse_selector)
                else:
                    self.components = Components(layout, settings, metrics, FileSource())
                    self.components.apply_policy(parse_selector)
            except OSError as error:
                raise DataDirectoryError(f"Cannot open the data in {self.directory}: {error}") from error
            closing.callback(self.components.close)
            threads = schedule.start_threads(self.components) if background else []
            if self.bucket_link is not None:
                closing.callback(self.bucket_link.close)
                threads += self.bucket_link.start_threads() if background else []
            for thread in threads:
                closing.callback(thread.join)
            closing.callback(self.components.stop)
            self._closing = closing.pop_all()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def interrupt(self) -> None:
        """Before closing: long work, such as a flush's upload, raises RetryLaterError soon."""
        self.components.stop()

    def close(self) -> None:
        """The log holds all that was acknowledged, so this waits for no more than a flush under way."""
        self._closing.close()

    @property
    def active_series(self) -> int:
        return self.components.writer.registrar.series.active

    @property
    def keeps_senders_behind(self) -> bool:
        """Samples come late, and other work slows their writes."""
        return self.components.writer.crowding.keeps_senders_behind

    @property
    def change_count(self) -> int:
        """Rises before any write or delete is acknowledged."""
        return self.components.writer.changes.count

    def retention_settings(self) -> dict[str, Any]:
        """Those in force, which the directory may have remembered."""
        return self.components.policy.retention.as_settings()

    def append(self, batches: Sequence[WriteBatch]) -> list[WriteResult]:
        """On return, what was not refused is durable and visible. The batches share one fsync."""
        with self._changing("The write") as components:
            components.space.require_room(batches)
            if self.bucket_link is not None:
                self.bucket_link.prepare_for_write(batches)
            return components.writer.append(batches)

    def reader(self, checkpoint: Callable[[], None] = lambda: None) -> StoredReader:
        return self.components.reader(checkpoint)

    def reconfigure(self, settings: StoreSettings) -> None:
        """Take on new limits on active series. The other settings need a restart."""
        with self.components.writer.lock:
            self.components.writer.registrar.configure(settings)

    def shed_memory(self) -> None:
        """Call it every few seconds. Overdue heads borrow from the sample cache, so overload adds little."""
        components = self.components
        components.narrowings.narrow(components.writer.generations[0].number)
        size_bytes = components.settings.sample_cache_size
        left_bytes = size_bytes - components.writer.overdue_head_bytes
        components.caches.budget.resize(max(left_bytes, int(_LEAST_CACHE_SHARE * size_bytes)))

    def limit_uses(self, count: int) -> list[LimitUse]:
        return self.components.writer.limit_uses(count)

    def flush_head(self) -> None:
        """Move what the log holds into recent files."""
        with self._changing("The flush") as components:
            components.flusher.flush_all()

    def flush(self) -> None:
        """Publish all that was acknowledged before this call in the public folders, and in the bucket."""
        with self._changing("The flush") as components:
            components.flusher.flush_all()
            components.repair()
            components.deleter.apply()
            components.compactor.seal_all()
            self._roll_up_changed_days()
            self._upload()

    def build_rollups(self) -> None:
        """Bring all rollups up to date with what is sealed now, however long the history."""
        with self._changing("Building rollups") as components:
            components.rollups.catch_up(components.catalog.days, is_patient=False)
            self._upload()

    def maintain(self) -> None:
        """Do now the repairs, merges, seals, deletes, rollups, expiry and uploads that are due."""
        with self._changing("Maintenance") as components:
            schedule.run_due_work(components)
            if self.bucket_link is not None:
                self.bucket_link.run_due_work()

    def delete_series(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> None:
        """On return the delete is durable, and readers no longer see the rows."""
        if not selectors:
            raise BadInputError("A delete needs at least one selector.")
        with self._changing("The delete") as components:
            if (tombstone := components.deleter.delete(selectors, start_ms, end_ms)) is None:
                return
            try:
                components.deleter.hide(tombstone)
                self._upload()
            except (OSError, PromlakeError, StoppingError) as error:
                raise RetryLaterError(
                    "The samples are deleted, and that holds. Label lookups and the bucket may not show it "
                    f"until this has passed: {str(error) or 'the server is shutting down.'}"
                ) from error

    def clean_tombstones(self) -> None:
        """Remove deleted rows from the files now, rather than soon."""
        with self._changing("Cleaning") as components:
            components.deleter.apply()
            self._roll_up_changed_days()
            self._upload()

    def snapshot(self) -> str:
        """Make a data directory of its own under `snapshots/`, and return its name."""
        with self._changing("The snapshot") as components:
            return components.snapshot()

    def _roll_up_changed_days(self) -> None:
        # The samples are safe, and the background task reports what is wrong.
        with suppress(OSError, PromlakeError):
            self.components.rollups.catch_up(list(self.components.catalog.change_counts), is_patient=False)

    def _upload(self) -> None:
        if self.bucket_link is not None:
            self.bucket_link.publish_everything()

    @contextmanager
    def _changing(self, what: str) -> Iterator[Components]:
        try:
            self.components.stop_if_closing()
            yield self.components
        except StoppingError:
            raise RetryLaterError("The server is shutting down.") from None
        except OSError as error:
            raise RetryLaterError(
                f"{what} did not finish: {error}. Check the disk, then try again."
            ) from error
