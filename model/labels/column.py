"""One label of many series, as a code for each series and a sorted dictionary of values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import (
    arrow_of,
    numpy_of,
    string_buffers,
    strings_of,
)
from promlake.common.units import MIB

ONLY_EMPTY = strings_of(np.zeros(2, np.int32), np.empty(0, np.uint8))
# With this many more values than series, picking those in use beats a pass over all.
_SPARSE_VALUES = 4096
# The Python objects around a column's arrays.
_COLUMN_BYTES = 600
# Less text than this is not worth reserving.
SMALL_TEXT_BYTES = MIB // 4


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


def text_size(strings: pa.StringArray) -> int:
    """Arrow's `nbytes` takes longer, and lets go of the GIL."""
    offsets = string_buffers(strings)[0]
    return int(offsets[-1] - offsets[0]) + offsets.nbytes


def _unite(
    codes: NDArray[np.int32], sizes: NDArray[np.int64], dictionaries: pa.StringArray
) -> pa.StringArray:
    # SQL's processes use this module too, and do without numba.
    from promlake.model.dictionaries import unite_dictionaries

    return unite_dictionaries(codes, sizes, dictionaries)


@dataclass(slots=True)  # Never changed, but a frozen one takes three times as long to make.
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
        return cls.united([column.compact() if column._is_sparse else column for column in columns])

    @classmethod
    def united(cls, columns: Sequence[LabelColumn]) -> LabelColumn:
        """As `concatenate`, and without unused values. It copies every dictionary whole."""
        codes = np.concatenate([column.codes for column in columns], dtype=np.int32)
        sizes = np.array([len(part) for column in columns for part in (column.codes, column.values)])
        dictionaries = pa.concat_arrays([column.values for column in columns])
        return cls(codes, _unite(codes, sizes, dictionaries))

    @classmethod
    def within_largest(cls, columns: Sequence[LabelColumn]) -> LabelColumn | None:
        """As `concatenate`, if one dictionary has the values of the other columns, which are short."""
        from promlake.model.dictionaries import positions_in  # As in `_unite`.

        largest, codes = max((column.values for column in columns), key=len), []
        for column in columns:
            if column.values is largest or len(column.values) == 1:
                codes.append(column.codes)
            elif 8 * len(column.codes) > len(largest):
                return None
            else:
                used = column.compact()
                if (positions := positions_in(largest, used.values)).min() < 0:
                    return None
                codes.append(positions[used.codes])
        return cls(np.concatenate(codes), largest)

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
        size_bytes = text_size(self.values)
        if size_bytes <= SMALL_TEXT_BYTES:
            return size_bytes
        return min(size_bytes, int(self.value_bytes().sum()))

    def to_strings(self) -> pa.StringArray:
        return self.values.take(arrow_of(self.codes))
