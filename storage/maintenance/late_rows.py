"""Finds which late rows an hour's main files lack, reading only the row groups that could hold them."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.model.keys import Keys
from promlake.model.rows import Assembled, Piece, Repeats, assemble, detach
from promlake.storage.catalog.catalog import Catalog
from promlake.storage.parquet.parts import Footer, Part, RowGroup
from promlake.storage.write.collisions import CollisionReporter


def without_stored(
    catalog: Catalog,
    main: Sequence[Part],
    keys: Keys,
    rows: Assembled,
    checkpoint: Callable[[], None],
    collisions: CollisionReporter,
) -> Assembled:
    """The rows that no part of `main` has. One that it has with another value is reported."""
    if not main or not len(rows.ts_ms):
        return rows
    is_new = np.ones(len(rows.ts_ms), np.bool_)
    for first, end, stored in _stored_rows(catalog, main, keys, rows, checkpoint):
        is_kept, repeats = _survivors(stored, rows.piece(first, end, stored.targets))
        is_new[rows.offsets[first] : rows.offsets[end]] &= is_kept
        collisions.in_merge(main[0].location.table, keys.take(slice(first, end)), repeats)
    return Assembled(offsets_of(is_new)[rows.offsets], rows.ts_ms[is_new], rows.cells[is_new], rows.payload)


def _stored_rows(
    catalog: Catalog, main: Sequence[Part], keys: Keys, rows: Assembled, checkpoint: Callable[[], None]
) -> Iterator[tuple[int, int, Piece]]:
    """A row group at a time: the first and end position of some keys, and what they have at those times."""
    span_ms = int(rows.ts_ms.min()), int(rows.ts_ms.max())
    for part in main:
        if not (part.might_contain(*span_ms) and might_hold(part, keys)):
            continue
        footer = catalog.read_part(part, functools.partial(Footer.read, part))
        for group, first, end in footer.groups_holding(keys):
            checkpoint()
            read = functools.partial(RowGroup.read, part, footer=footer, group=group)
            stored, count = catalog.read_part(part, read).pick(
                keys.ids[first:end], np.arange(end - first), *span_ms
            )
            if count:
                yield first, end, stored


def might_hold(part: Part, keys: Keys) -> bool:
    return keys.count_before(part.first_key) < keys.count_through(part.last_key)


def _survivors(stored: Piece, late: Piece) -> tuple[NDArray[np.bool_], Repeats]:
    """Which of the late rows a merge of the two would keep."""
    stored, late, series = detach(stored), detach(late), len(late.targets)
    stored_rows, late_rows = len(stored.ts_ms), len(late.ts_ms)
    merged, repeats = assemble([stored, late], series)
    if late.payload is None:  # With a payload, cells already number the rows in the order given.
        numbers = np.split(np.arange(stored_rows + late_rows), [stored_rows])
        merged, _ = assemble([stored._replace(cells=numbers[0]), late._replace(cells=numbers[1])], series)
    is_kept = np.zeros(stored_rows + late_rows, np.bool_)
    is_kept[merged.cells] = True
    return is_kept[stored_rows:], repeats
