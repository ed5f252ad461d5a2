"""Reads a data directory without owning it, as `promlake query --data-dir` does.

It takes no lock, and is made only of parts that cannot write, so it may run beside a server.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from promlake.common.errors import DamagedFileError, DataDirectoryError

from .catalog.catalog_reader import CatalogReader
from .catalog.damage import DamageLog
from .catalog.file_source import FileSource
from .catalog.state import State
from .catalog.tombstones import Tombstone, read_tombstones
from .head.changes import Changes
from .head.generation import Generation
from .index.index_reader import IndexReader
from .layout import Layout
from .read.caches import ReadCaches
from .read.scanner import Scanner
from .read.stored_reader import StoredReader, StoreView
from .settings import StoreSettings
from .wal.log import opened_log
from .write.recovery import replay_log
from .write.registrar import Registrar


def read_directory(directory: Path, **bucket_settings: Any) -> StoredReader:
    """Sees what was acknowledged before this call. Reads raise RetryLaterError if a server removes a file."""
    layout = Layout(Path(directory).absolute())
    layout.require_readable()
    try:
        return StoredReader(_view_of(layout, StoreSettings(), bucket_settings), Changes(), 0)
    except OSError as error:
        raise DataDirectoryError(f"Cannot open the data in {layout.root}: {error}") from error


def _view_of(layout: Layout, settings: StoreSettings, bucket_settings: Mapping[str, Any]) -> StoreView:
    files = FileSource()
    if layout.attachment.exists():
        from .bucket.writer.link import attached_tier  # Slow to import.

        files = attached_tier(layout, bucket_settings)
    damage, state, generation = DamageLog(layout), State(layout), Generation(1, settings.head_samples)
    damage.record_lost_state()
    tombstones: tuple[Tombstone, ...] = ()
    with suppress(FileNotFoundError, DamagedFileError):  # Damage has just been recorded.
        tombstones = read_tombstones(layout.tombstones, pending_only=True)
    # The log first: rows leave it only once they are in files that the catalog then finds.
    with opened_log(layout.log) as log_files:
        catalog = CatalogReader(layout, damage, files)
        index = IndexReader(catalog, settings.index_cache_size)
        replay_log(log_files, generation, Registrar(settings, index, state), state, damage)
    scanner = Scanner(catalog, ReadCaches(settings.sample_cache_size), [generation.view()], lambda: None)
    return StoreView(
        scanner,
        index.segments,
        tombstones,
        state.metadata,
        damage.warnings,
        one_id_a_day=not files.has_bucket,
    )
