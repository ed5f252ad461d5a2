"""A consistent copy of a live data directory, made of hard links."""

import os
from datetime import UTC, datetime
from pathlib import Path

from promlake.common import durable
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.index.index import SeriesIndex
from promlake.storage.layout import ROLLUP_FOLDERS, SERIES
from promlake.storage.spares import SPARE

_COPIED = ("state", SPARE, "quarantine", "manifests", "published", "index", "recent", SERIES, *Table)


def take_snapshot(catalog: Catalog, index: SeriesIndex) -> str:
    """The caller has flushed the log. No file changes in place, so links will do."""
    layout = catalog.layout
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{durable.unique_name()[-8:]}"
    unfinished = layout.staging / f"snapshot_{name}"
    try:
        unfinished.mkdir()
        durable.link_or_copy(layout.marker, unfinished / layout.marker.name)
        with index.change_lock, catalog.lock:
            catalog.save()
            for folder in (*_COPIED, *ROLLUP_FOLDERS.values()):
                _link_tree(layout.root / folder, unfinished / folder)
        for parent, _, _ in os.walk(unfinished, onerror=_raise_unless_absent):
            durable.sync(Path(parent))
        durable.move(unfinished, layout.snapshots / name)
    finally:
        durable.remove(unfinished)
    return name


def _raise_unless_absent(error: OSError) -> None:
    """A walk otherwise passes over a folder that it cannot open, as when descriptors run out."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _link_tree(source: Path, target: Path) -> None:
    for parent, _, names in os.walk(source, onerror=_raise_unless_absent):
        folder = target / Path(parent).relative_to(source)
        folder.mkdir()
        for name in names:
            if not name.endswith(".tmp"):
                durable.link_or_copy(Path(parent, name), folder / name)
