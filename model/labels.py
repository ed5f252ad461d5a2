"""Many label sets at once: by row for writing, by column for querying."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import (
    arrow_of,
    expand_ranges,
    numpy_of,
    offsets_of,
    string_buffers,
    strings_of,
    text_scalar,
)
from promlake.common.units import MIB

METRIC_NAME = "__name__"
ONLY_EMPTY = strings_of(np.zeros(2, np.int32), np.empty(0, np.uint8))
# With this many more values than series, picking those in use beats a pass over all.
_SPARSE_VALUES = 4096
# The Python objects around a column's arrays.
_COLUMN_BYTES = 600
# Up to this many names, going through every column is the quickest way to whole label sets.
FEW_NAMES = 64
# A pair's number, with the temporaries that gather, renumber and sort it.
PAIR_BYTES = 48
SETS_PER_PASS = 4096
_SAMPLED_SETS = 512
# Less than this is not worth reserving.
_SMALL_COLUMN_SETS, _SMALL_TEXT_BYTES = 1024, MIB // 4
_LARGEST_KEPT_SETS, _LARGEST_KEPT_CELLS = 100_000, 100_000 * FEW_NAMES


def format_labels(labels: Mapping[str, str]) -> str:
    """A label set as it appears in messages: `{a="1", "b.c"="2"}`."""

    def quote(text: str) -> str:
        return orjson.dumps(text).decode()

    pairs = (
        f"{name if name.isascii() and name.isidentifier() else quote(name)}={quote(value)}"
        for name, value in sorted(labels.items())
    )
    return "{" + ", ".join(pairs) + "}"


def sorted_dictionary(strings: pa.StringArray) -> tuple[NDArray[np.int32], pa.StringArray]:
    """The distinct strings in byte order, and each string's position among them."""
    encoded = pc.dictionary_encode(strings)
    order = numpy_of(pc.sort_indices(encoded.dictionary), np.int64)
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order), dtype=np.int32)
    return rank[numpy_of(encoded.indices, np.int32)], encoded.dictionary.take(arrow_of(order))


def string_bytes(strings: pa.StringArray, positions: NDArray[Any]) -> NDArray[np.int32]:
    """The length of the string at each position."""
    offsets = string_buffers(strings)[0]
    return offsets[1:][positions] - offsets[positions]


def _text_size(strings: pa.StringArray) -> int:
    """Arrow's `nbytes` takes longer, and lets go of the GIL."""
    offsets = string_buffers(strings)[0]
    return int(offsets[-1] - offsets[0]) + offsets.nbytes


def _unite(
    codes: NDArray[np.int32], sizes: NDArray[np.int64], dictionaries: pa.StringArray
) -> pa.StringArray:
    # SQL's processes use this module too, and do without numba.
    from .dictionaries import unite_dictionaries

    return unite_dictionaries(codes, sizes, dictionaries)


@dataclass(frozen=True, slots=True)
class LabelRows:
    """Set `i` holds the pairs numbered `pairs[offsets[i]:offsets[i + 1]]`, in any order.

    Pair `p` is `names[p]=values[p]`. The same pair may have several numbers. Within a set, names are
    unique and no name or value is empty. `__name__` is a pair like any other.
    """

    offsets: NDArray[np.int64]
    pairs: NDArray[np.int32]
    names: pa.StringArray
    values: pa.StringArray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_dicts(cls, label_sets: Iterable[Mapping[str, str]]) -> LabelRows:
        """For small inputs: this runs Python for every label."""
        numbers: dict[tuple[str, str], int] = {}
        rows = [
            [numbers.setdefault(pair, len(numbers)) for pair in labels.items() if pair[1]]
            for labels in label_sets
        ]
        return cls(
            offsets_of(np.array([len(row) for row in rows], np.int64)),
            np.array([pair for row in rows for pair in row], np.int32),
            pa.array([name for name, _ in numbers], pa.string()),
            pa.array([value for _, value in numbers], pa.string()),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[LabelRows]) -> LabelRows:
        if len(parts) == 1:
            return parts[0]
        first_pairs = offsets_of(np.array([len(part.names) for part in parts])).tolist()
        return cls(
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.pairs + first for part, first in zip(parts, first_pairs, strict=False)]),
            pa.concat_arrays([part.names for part in parts]),
            pa.concat_arrays([part.values for part in parts]),
        )

    def take(self, rows: NDArray[Any]) -> LabelRows:
        """The given sets, with only the pairs that they use."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        pairs = self.pairs[expand_ranges(self.offsets[rows], lengths)]
        used = np.zeros(len(self.names), np.bool_)
        used[pairs] = True
        kept = arrow_of(np.flatnonzero(used))
        renumbered = np.cumsum(used, dtype=np.int32) - np.int32(1)
        return LabelRows(
            offsets_of(lengths), renumbered[pairs], self.names.take(kept), self.values.take(kept)
        )

    def as_dict(self, row: int) -> dict[str, str]:
        pairs = arrow_of(self.pairs[self.offsets[row] : self.offsets[row + 1]])
        return dict(zip(self.names.take(pairs).to_pylist(), self.values.take(pairs).to_pylist(), strict=True))

    def column(self, name: str) -> LabelColumn:
        wanted = numpy_of(pc.indices_nonzero(pc.equal(self.names, text_scalar(name))), np.int64)
        values = LabelColumn.from_strings(self.values.take(arrow_of(wanted)))
        code_of_pair = np.zeros(len(self.names), np.int32)
        code_of_pair[wanted] = values.codes
        found = np.flatnonzero((code_of_pair > 0).take(self.pairs))
        codes = np.zeros(len(self), np.int32)
        rows = slice(None) if len(found) == len(self) else self.offsets.searchsorted(found, "right") - 1
        codes[rows] = code_of_pair[self.pairs[found]]
        return LabelColumn(codes, values.values)

    def to_table(self) -> LabelTable:
        names = pc.unique(self.names).to_pylist()
        load = self.column if len(names) <= FEW_NAMES else _ColumnsOfRows(self).column
        return LabelTable(len(self), names, load, self._ordered_rows, len(self.pairs) / max(len(self), 1))

    @classmethod
    def of_used(
        cls,
        offsets: NDArray[np.int64],
        pairs: NDArray[Any],
        names_of: Callable[[NDArray[Any]], tuple[pa.StringArray, NDArray[Any]]],
        values: pa.StringArray,
    ) -> LabelRows:
        """With copies of only the pairs in use. `names_of` gives some names, and each pair's among them."""
        used, numbers = np.unique(pairs, return_inverse=True)
        names, places = names_of(used)
        text_bytes = int(string_bytes(names, places).sum() + string_bytes(values, used).sum())
        with work.holding(3 * text_bytes):
            return cls(
                offsets, numbers.astype(np.int32), names.take(arrow_of(places)), values.take(arrow_of(used))
            )

    @classmethod
    def side_by_side(cls, parts: Sequence[LabelRows]) -> LabelRows:
        """Each set has its pairs from all the parts, in name order. Equal names keep the parts' order."""
        whole, size = cls.concatenate(parts), len(parts[0])
        sets = np.tile(np.arange(size), len(parts)).repeat(np.diff(whole.offsets))
        ranks, names = sorted_dictionary(whole.names)
        order = np.argsort(sets * len(names) + ranks[whole.pairs], kind="stable")
        return cls(
            sum(part.offsets for part in parts[1:]) + parts[0].offsets, whole.pairs[order], *whole.texts
        )

    @property
    def texts(self) -> tuple[pa.StringArray, pa.StringArray]:
        return self.names, self.values

    @property
    def size_bytes(self) -> int:
        return self.offsets.nbytes + self.pairs.nbytes + self.names.nbytes + self.values.nbytes

    def reordered(self, rows: NDArray[Any]) -> LabelRows:
        """Like `take`, but with all the pairs."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        return LabelRows(
            offsets_of(lengths), self.pairs[expand_ranges(self.offsets[rows], lengths)], *self.texts
        )

    def where(self, wanted: NDArray[np.bool_]) -> LabelRows:
        """`wanted` has a flag for each entry of `pairs`."""
        return LabelRows(offsets_of(wanted)[self.offsets], self.pairs[wanted], *self.texts)

    def with_names(self, is_wanted: Callable[[str], bool]) -> LabelRows:
        codes, names = sorted_dictionary(self.names)
        return self.where(np.fromiter(map(is_wanted, names.to_pylist()), np.bool_)[codes][self.pairs])

    def sums(self, amounts: NDArray[Any]) -> NDArray[np.int64]:
        """For each set, the total of its pairs' amounts."""
        return np.diff(offsets_of(amounts[self.pairs])[self.offsets])

    def _ordered_rows(self, rows: NDArray[np.int64]) -> LabelRows:
        with work.holding(PAIR_BYTES * int((self.offsets[rows + 1] - self.offsets[rows]).sum())):
            some = self.reordered(rows)
            some = LabelRows.of_used(some.offsets, some.pairs, lambda used: (self.names, used), self.values)
            return LabelRows.side_by_side([some])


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


@dataclass(frozen=True, slots=True)
class LabelColumn:
    """One label of many series: series `i` has `values[codes[i]]`.

    `values` is sorted, without repeats, and starts with "", so code 0 means that the label is absent
    and codes compare as their strings do. It may hold values that no series uses.
    """

    codes: NDArray[np.int32]
    values: pa.StringArray

    @classmethod
    def absent(cls, size: int) -> LabelColumn:
        return cls(np.zeros(size, np.int32), ONLY_EMPTY)

    @classmethod
    def from_strings(cls, strings: pa.StringArray) -> LabelColumn:
        codes, values = sorted_dictionary(pa.concat_arrays([ONLY_EMPTY, strings]))
        return cls(codes[1:], values)

    @classmethod
    def concatenate(cls, columns: Sequence[LabelColumn]) -> LabelColumn:
        """One column after another, under one dictionary."""
        filled = [column.values for column in columns if len(column.values) > 1] or [ONLY_EMPTY]
        if all(values is filled[0] or values.equals(filled[0]) for values in filled):
            return cls(np.concatenate([column.codes for column in columns]), filled[0])
        columns = [column.compact() if column._is_sparse else column for column in columns]
        codes = np.concatenate([column.codes for column in columns], dtype=np.int32)
        sizes = np.array([len(part) for column in columns for part in (column.codes, column.values)])
        dictionaries = pa.concat_arrays([column.values for column in columns])
        return cls(codes, _unite(codes, sizes, dictionaries))

    @property
    def _is_sparse(self) -> bool:
        return len(self.values) > 8 * len(self.codes) + _SPARSE_VALUES

    def take(self, rows: NDArray[Any] | slice) -> LabelColumn:
        return LabelColumn(self.codes[rows], self.values)

    def compact(self) -> LabelColumn:
        """The same column without unused values."""
        if self._is_sparse:
            kept = np.unique(np.append(self.codes, np.int32(0)))
            return LabelColumn(
                kept.searchsorted(self.codes).astype(np.int32), self.values.take(arrow_of(kept))
            )
        codes = self.codes.astype(np.int32)
        values = _unite(codes, np.array([len(codes), len(self.values)]), self.values)
        return self if len(values) == len(self.values) else LabelColumn(codes, values)

    def detached(self) -> LabelColumn:
        """A compact copy, which keeps no index file alive."""
        column = self.compact()
        if column is self:
            return LabelColumn(self.codes.copy(), pa.concat_arrays([self.values]))
        return column

    @property
    def size_bytes(self) -> int:
        """Of a detached column."""
        return self.codes.nbytes + self.values.get_total_buffer_size() + _COLUMN_BYTES

    def value_bytes(self) -> NDArray[np.int32]:
        """The length of each series' value."""
        return string_bytes(self.values, self.codes)

    def used_bytes(self) -> int:
        """At least the size of the values that `compact` keeps, and close to it if they are many."""
        size_bytes = _text_size(self.values)
        if size_bytes <= _SMALL_TEXT_BYTES:
            return size_bytes
        return min(size_bytes, int(self.value_bytes().sum()))

    def to_strings(self) -> pa.StringArray:
        return self.values.take(arrow_of(self.codes))


def _longest_bytes(column: LabelColumn) -> int:
    if len(column.values) > len(column.codes):
        return int(column.value_bytes().max())
    return int(np.diff(string_buffers(column.values)[0]).max())


class LabelTable:
    """Label sets by column. A column is loaded when first used, so `sum by (mode)` reads only `mode`.

    `names` is sorted, and may include labels that no series in the table has. Whatever needs all the labels
    of a table that `is_sparse` reads them by row, at a cost that follows the labels that are present.
    """

    __slots__ = ("_columns", "_known", "_load", "_load_rows", "_width", "names", "size")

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

    def __len__(self) -> int:
        return self.size

    @classmethod
    def from_columns(cls, size: int, columns: Mapping[str, LabelColumn]) -> LabelTable:
        table = cls(size, columns, columns.__getitem__)
        table._columns = dict(columns)
        return table

    @classmethod
    def from_dicts(cls, label_sets: Sequence[Mapping[str, str]]) -> LabelTable:
        """For small inputs: this runs Python for every label."""
        return LabelRows.from_dicts(label_sets).to_table()

    @classmethod
    def concatenate(cls, tables: Sequence[LabelTable]) -> LabelTable:
        if len(tables) <= 1:
            return tables[0] if tables else cls.from_columns(0, {})
        size = sum(table.size for table in tables)
        # Columns with large dictionaries of their own. Others come to share those, so they stay reserved.
        large: dict[str, LabelColumn] = {}

        def load(name: str) -> LabelColumn:
            if name in large:
                return large[name]
            columns = [table.peek(name) for table in tables]
            filled = {id(column.values): column.values for column in columns if len(column.values) > 1}
            if len(filled) < 2 or sum(map(_text_size, filled.values())) <= _SMALL_TEXT_BYTES:
                return LabelColumn.concatenate(columns)
            work.checkpoint()
            with work.holding(3 * sum(column.used_bytes() for column in columns)):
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
        rows = self.to_rows()
        work.reserve(rows.size_bytes + PAIR_BYTES * len(rows.pairs))
        pairs = list(zip(rows.names.to_pylist(), rows.values.to_pylist(), strict=True))
        entries, offsets = list(map(pairs.__getitem__, rows.pairs.tolist())), rows.offsets.tolist()
        return [dict(entries[first:end]) for first, end in itertools.pairwise(offsets)]

    def to_rows(self) -> LabelRows:
        """The same sets by row, each with its pairs in name order."""
        return self.rows(np.arange(self.size)) if self.is_sparse else self._rows_of_columns()

    def _rows_of_columns(self) -> LabelRows:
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
