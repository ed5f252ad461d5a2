"""Label sets as queries see them: a table whose columns are loaded when first needed.

A table is a pair of loaders, one for a column and one for some rows. Views and joins of tables only chain
loaders, so they copy nothing until they are read. There is no lock: two threads may both load a column.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import (
    arrow_of,
    offsets_of,
    string_buffers,
    text_scalar,
)

from .column import ONLY_EMPTY, SMALL_TEXT_BYTES, LabelColumn, sorted_dictionary, text_size
from .packed import MOST_PACKED_SETS, PackedLabels
from .rows import PAIR_BYTES, LabelRows

# Up to this many names, going through every column is the quickest way to whole label sets.
FEW_NAMES = 64
SETS_PER_PASS = 4096
_SAMPLED_SETS = 512
_FEW_CELLS = 4096
_MOST_PACKED_TABLES = 8
# A column of fewer sets is not worth reserving.
_SMALL_COLUMN_SETS = 1024
_LARGEST_KEPT_SETS, _LARGEST_KEPT_CELLS = 100_000, 100_000 * FEW_NAMES


class LabelTable:
    """Label sets by column. A column is loaded when first used, so `sum by (mode)` reads only `mode`.

    `names` is sorted, and may include labels that no series in the table has. Whatever needs all the labels
    of a table that `is_sparse` reads them by row, at a cost that follows the labels that are present.
    A small table may also be `packed`, and its views then are too.
    """

    __slots__ = (
        "__weakref__",
        "_columns",
        "_known",
        "_load",
        "_load_rows",
        "_width",
        "names",
        "packed",
        "size",
    )

    def __init__(
        self,
        size: int,
        names: Iterable[str],
        load: Callable[[str], LabelColumn],
        load_rows: Callable[[NDArray[np.int64]], LabelRows] | None = None,
        width: float | None = None,
    ) -> None:
        """`load_rows` does the work of `rows`. `width` is about how many labels a set has."""
        self.size = size
        self._known = frozenset(names)
        self.names = tuple(sorted(self._known))
        self._load = load
        self._load_rows = load_rows if len(self.names) > FEW_NAMES else None
        self._width = len(self.names) if width is None else min(width, len(self.names))
        self._columns: dict[str, LabelColumn] = {}
        self.packed: PackedLabels | None = None

    def __len__(self) -> int:
        return self.size

    @classmethod
    def from_columns(cls, size: int, columns: Mapping[str, LabelColumn]) -> LabelTable:
        table = cls(size, columns, columns.__getitem__)
        table._columns = dict(columns)
        return table

    @classmethod
    def from_packed(cls, packed: PackedLabels) -> LabelTable:
        table = cls(packed.codes.shape[1], packed.names, packed.column)
        table.packed = packed
        return table

    @classmethod
    def from_rows(cls, rows: LabelRows) -> LabelTable:
        names = pc.unique(rows.names).to_pylist()
        load = rows.column if len(names) <= FEW_NAMES else _ColumnsOfRows(rows).column
        return cls(len(rows), names, load, rows.in_name_order, len(rows.pairs) / max(len(rows), 1))

    @classmethod
    def from_dicts(cls, label_sets: Sequence[Mapping[str, str]]) -> LabelTable:
        """For small inputs: this runs Python for every label."""
        return cls.from_rows(LabelRows.from_dicts(label_sets))

    @classmethod
    def concatenate(
        cls, tables: Sequence[LabelTable], shortcut: Callable[[str], LabelColumn | None] = lambda name: None
    ) -> LabelTable:
        """`shortcut` may have a quicker way to a whole column."""
        tables = [table for table in tables if table.size] or tables[:1]
        if len(tables) <= 1:
            return tables[0] if tables else cls.from_columns(0, {})
        size = sum(table.size for table in tables)
        packed = [table.packed for table in tables if table.packed]
        is_small = size <= 2 * MOST_PACKED_SETS and len(packed) == len(tables) <= _MOST_PACKED_TABLES
        is_small = is_small and len({name for table in tables for name in table.names}) <= FEW_NAMES
        if is_small and (whole := PackedLabels.concatenate(packed)):
            return cls.from_packed(whole)
        # Columns with large dictionaries of their own. Others come to share those, so they stay reserved.
        large: dict[str, LabelColumn] = {}

        def load(name: str) -> LabelColumn:
            if name in large:
                return large[name]
            if (whole := shortcut(name)) is not None:
                return whole
            columns = [table.peek(name) for table in tables]
            filled = {id(column.values): column.values for column in columns if len(column.values) > 1}
            if len(filled) < 2 or sum(map(text_size, filled.values())) <= SMALL_TEXT_BYTES:
                return LabelColumn.concatenate(columns)
            work.checkpoint()
            with work.holding(3 * sum(column.used_bytes() for column in columns)):
                if (joined := LabelColumn.within_largest(columns)) is not None:
                    return joined
                joined = LabelColumn.concatenate([column.compact() for column in columns])
            work.reserve(joined.size_bytes)
            return large.setdefault(name, joined)

        def load_rows(rows: NDArray[np.int64]) -> LabelRows:
            firsts = offsets_of(np.array([table.size for table in tables]))
            order = np.argsort(rows)
            rising = rows[order]
            cuts = rising.searchsorted(firsts)
            parts = [
                tables[i].rows(rising[cuts[i] : cuts[i + 1]] - firsts[i])
                for i in np.flatnonzero(np.diff(cuts)).tolist()
            ]
            with work.holding(2 * sum(part.size_bytes for part in parts)):
                return LabelRows.concatenate(parts).reordered(np.argsort(order))

        width = sum(table._width * table.size for table in tables) / max(size, 1)
        return cls(size, (name for table in tables for name in table.names), load, load_rows, width)

    @property
    def is_sparse(self) -> bool:
        """It has many names, and either few sets or few of the names in each."""
        return self._load_rows is not None and (
            self.size <= SETS_PER_PASS or len(self.names) > 4 * self._width
        )

    def has(self, name: str) -> bool:
        return name in self._known

    def column(self, name: str) -> LabelColumn:
        """The named label, kept for later calls. A label that is not in `names` is absent everywhere."""
        column = self._columns.get(name)
        if column is None:
            if name not in self._known:
                return LabelColumn.absent(self.size)
            if self.size > _SMALL_COLUMN_SETS:
                work.checkpoint()
                work.reserve(4 * self.size)
            column = self._columns[name] = self._load(name)
        return column

    def peek(self, name: str) -> LabelColumn:
        """Like `column`, but does not keep it: for a single pass over a large table."""
        column = self._columns.get(name)
        if column is not None:
            return column
        return self._load(name) if name in self._known else LabelColumn.absent(self.size)

    def read(self, name: str) -> LabelColumn:
        """A column, which is kept for later only if the table is small."""
        is_small = self.size <= _LARGEST_KEPT_SETS and self.size * len(self.names) <= _LARGEST_KEPT_CELLS
        return self.column(name) if is_small else self.peek(name)

    def compact_column(self, name: str) -> LabelColumn:
        """Without unused values. Their copy is reserved."""
        column = self.column(name)
        work.reserve(size_bytes := column.used_bytes())
        with work.holding(size_bytes):
            return column.compact()

    def take(self, rows: NDArray[Any]) -> LabelTable:
        """The sets at these positions, in this order. This table keeps the columns that are read."""
        return self.view(rows, read=LabelTable.column)

    def view(
        self,
        rows: NDArray[Any] | None = None,
        names: Collection[str] | None = None,
        read: Callable[[LabelTable, str], LabelColumn] = peek,
    ) -> LabelTable:
        """Some of the sets, with some of the labels. None means all."""
        kept = self._known if names is None else self._known.intersection(names)
        if self.packed and (rows is None or len(rows) <= 2 * MOST_PACKED_SETS):
            return LabelTable.from_packed(self.packed.view(rows, None if names is None else kept))

        def load_rows(wanted: NDArray[np.int64]) -> LabelRows:
            found = self.rows(wanted if rows is None else rows[wanted].astype(np.int64, copy=False))
            return found if len(kept) == len(self._known) else found.with_names(kept.__contains__)

        if rows is None:
            return LabelTable(self.size, kept, lambda name: read(self, name), load_rows, self._width)
        return LabelTable(len(rows), kept, lambda name: read(self, name).take(rows), load_rows, self._width)

    def overlaid(self, other: LabelTable) -> LabelTable:
        """Each label that the other table names comes from it, even where it is absent there."""

        def load_rows(rows: NDArray[np.int64]) -> LabelRows:
            parts = [self.rows(rows).with_names(lambda name: not other.has(name)), other.rows(rows)]
            with work.holding(sum(2 * part.size_bytes + PAIR_BYTES * len(part.pairs) for part in parts)):
                return LabelRows.side_by_side(parts)

        return LabelTable(
            self.size,
            self._known | other._known,
            lambda name: (other if other.has(name) else self).read(name),
            load_rows,
            self._width + other._width,
        )

    def with_columns(self, columns: Mapping[str, LabelColumn]) -> LabelTable:
        return self.overlaid(LabelTable.from_columns(self.size, columns))

    def rows(self, rows: NDArray[np.int64]) -> LabelRows:
        """The sets at these positions, each with its pairs in name order. Some pairs may be unused."""
        work.checkpoint()
        if self._load_rows is None or not len(rows):
            return self.take(rows)._rows_of_columns()
        return self._load_rows(rows)

    def passes(self) -> Iterator[tuple[int, LabelRows]]:
        """All the sets by row, some at a time, with the position of the first."""
        step = int(SETS_PER_PASS * FEW_NAMES // max(self._width, FEW_NAMES)) or 1
        for first in range(0, self.size, step):
            yield first, self.rows(np.arange(first, min(first + step, self.size)))

    def text_bytes(self, pair_bytes: int = 0) -> NDArray[np.int64]:
        """For each set, the length of its names and values, and `pair_bytes` more for each label."""
        sizes = np.zeros(self.size, np.int64)
        if self.is_sparse:
            for first, rows in self.passes():
                names, values = (np.diff(string_buffers(texts)[0]) for texts in rows.texts)
                sizes[first : first + len(rows)] = rows.sums(names + values + pair_bytes)
            return sizes
        for name in self.names:
            column = self.column(name)
            sizes += column.value_bytes() + (column.codes > 0) * (len(name.encode()) + pair_bytes)
        return sizes

    def generous_text_bytes(self, pair_bytes: int = 0) -> int:
        """Quick, and far above the total of `text_bytes`: certainly so, unless the table is sparse."""
        if self.is_sparse:
            some = self.view(np.arange(0, self.size, self.size // _SAMPLED_SETS + 1))
            return 16 * self.size * int(some.text_bytes(pair_bytes).max(initial=0))
        set_bytes, is_small = 0, self.size <= _SMALL_COLUMN_SETS
        for name in self.names:
            column = self.column(name)
            longest = column.values.get_total_buffer_size() if is_small else _longest_bytes(column)
            set_bytes += 4 * len(name) + pair_bytes + longest
        return self.size * set_bytes

    def to_dicts(self) -> list[dict[str, str]]:
        """For small tables: this runs Python for every label. Equal values share their memory."""
        if not self.size:
            return []
        rows = self.to_rows()
        work.reserve(rows.size_bytes + PAIR_BYTES * len(rows.pairs))
        pairs = list(zip(rows.names.to_pylist(), rows.values.to_pylist(), strict=True))
        entries, offsets = list(map(pairs.__getitem__, rows.pairs.tolist())), rows.offsets.tolist()
        return [dict(entries[first:end]) for first, end in itertools.pairwise(offsets)]

    def to_rows(self) -> LabelRows:
        """The same sets by row, each with its pairs in name order."""
        return self.rows(np.arange(self.size)) if self.is_sparse else self._rows_of_columns()

    def _rows_of_columns(self) -> LabelRows:
        if 0 < self.size * len(self.names) <= _FEW_CELLS:
            columns = [self.peek(name) for name in self.names]
            if sum(text_size(column.values) for column in columns) <= SMALL_TEXT_BYTES:
                return _rows_at_once(self.names, columns)
        lengths = np.zeros(self.size, np.int64)
        present, codes, names, values = [], [], [ONLY_EMPTY[:0]], [ONLY_EMPTY[:0]]
        pair_count = 0
        with ExitStack() as held:
            for name in self.names if self.size else ():
                work.checkpoint()
                column = self.peek(name)
                rows = np.flatnonzero(column.codes)
                name_bytes = len(name) * min(len(column.values), len(rows))
                held.enter_context(work.holding(16 * len(rows) + 2 * (column.used_bytes() + name_bytes)))
                column = column.compact()
                lengths[rows] += 1
                present.append(rows)
                codes.append(column.codes[rows] + np.int32(pair_count - 1))
                names.append(pa.repeat(text_scalar(name), len(column.values) - 1))
                values.append(column.values[1:])
                pair_count += len(column.values) - 1
            offsets = offsets_of(lengths)
            pairs = np.empty(offsets[-1], np.int32)
            cursors = offsets[:-1].copy()
            for rows, row_codes in zip(present, codes, strict=True):
                pairs[cursors[rows]] = row_codes
                cursors[rows] += 1
            return LabelRows(offsets, pairs, pa.concat_arrays(names), pa.concat_arrays(values))


def _rows_at_once(names: Sequence[str], columns: Sequence[LabelColumn]) -> LabelRows:
    """For a small table, where the number of calls is all that costs."""
    firsts = np.array([0, *itertools.accumulate(len(column.values) for column in columns)])
    codes = np.array([column.codes for column in columns]).T
    is_present = codes > 0
    return LabelRows.of_used(
        offsets_of(is_present.sum(axis=1)),
        (codes + firsts[:-1])[is_present],
        lambda used: (pa.array(names, pa.string()), firsts.searchsorted(used) - 1),
        pa.concat_arrays([column.values for column in columns]),
    )


def _longest_bytes(column: LabelColumn) -> int:
    if len(column.values) > len(column.codes):
        return int(column.value_bytes().max())
    return int(np.diff(string_buffers(column.values)[0]).max())


class _ColumnsOfRows:
    """Finds a label's pairs without a pass over those of all the others."""

    def __init__(self, rows: LabelRows) -> None:
        self._rows = rows
        self._index: tuple[dict[str, int], NDArray[np.int64], NDArray[np.int64]] | None = None
        self._has_served = False

    def column(self, name: str) -> LabelColumn:
        rows = self._rows
        if not self._has_served:  # One pass is quicker than sorting, and often one label is all.
            self._has_served = True
            return rows.column(name)
        if self._index is None:
            work.reserve(16 * len(rows.pairs))
            codes, names = sorted_dictionary(rows.names)
            codes = codes[rows.pairs]
            numbers = dict(zip(names.to_pylist(), range(len(names)), strict=True))
            self._index = numbers, offsets_of(np.bincount(codes, minlength=len(names))), codes.argsort()
        numbers, starts, order = self._index
        entries = order[starts[numbers[name]] : starts[numbers[name] + 1]]
        used, places = np.unique(rows.pairs[entries], return_inverse=True)
        found = LabelColumn.from_strings(rows.values.take(arrow_of(used)))
        codes = np.zeros(len(rows), np.int32)
        codes[rows.offsets.searchsorted(entries, "right") - 1] = found.codes[places]
        return LabelColumn(codes, found.values)
