"""A consistent copy of a live data directory, made of hard links."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from promlake.common import durable
from promlake.model.tables import Table
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.index.index import SeriesIndex
from promlake.storage.layout import ROLLUP_FOLDERS, SERIES, Layout, day_named
from promlake.storage.receipts import RECEIPTS
from promlake.storage.spares import SPARE

_PRIVATE = ("state", SPARE, "quarantine", "manifests", "published", "index", "recent")
_COPIED = (*_PRIVATE, SERIES, *Table, *ROLLUP_FOLDERS.values())


def take_snapshot(catalog: Catalog, index: SeriesIndex, name: str | None = None) -> str:
    """The caller has flushed the log. No file changes in place, so links will do."""
    name = name or f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{durable.unique_name()[-8:]}"
    with _linking(catalog.layout, name) as link, index.change_lock, catalog.lock:
        catalog.save()
        link(_COPIED)
    return name


def snapshot_of_stopped(layout: Layout, name: str) -> None:
    """The caller has the directory's lock. With the log and unfinished changes, it recovers as that would."""
    changes = [entry for entry in durable.list_names(layout.staging) if day_named(entry) is not None]
    with _linking(layout, name) as link:
        link([*_COPIED, layout.log.name, RECEIPTS, *(f"{layout.staging.name}/{entry}" for entry in changes)])


@contextmanager
def _linking(layout: Layout, name: str) -> Iterator[Callable[[Iterable[str]], None]]:
    """Gives a function that adds files and folders to the snapshot, which appears afterwards."""
    unfinished = layout.staging / f"snapshot_{name}"

    def link(paths: Iterable[str]) -> None:
        for path in (layout.marker.name, *paths):
            _link_tree(layout.root / path, unfinished / path)

    try:
        unfinished.mkdir(parents=True)
        yield link
        for parent, _, _ in os.walk(unfinished, onerror=_raise_unless_absent):
            durable.sync(Path(parent))
        durable.move(unfinished, layout.snapshots / name)
    finally:
        durable.remove(unfinished)


def _raise_unless_absent(error: OSError) -> None:
    """A walk otherwise passes over a folder that it cannot open, as when descriptors run out."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _link_tree(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(exist_ok=True)
        return durable.link_or_copy(source, target)
    for parent, _, names in os.walk(source, onerror=_raise_unless_absent):
        folder = target / Path(parent).relative_to(source)
        folder.mkdir(parents=True)
        for name in names:
            if not name.endswith(".tmp"):
                durable.link_or_copy(Path(parent, name), folder / name)
