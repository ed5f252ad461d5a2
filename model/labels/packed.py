"""All the labels of a few series in one matrix, since a call for each column costs more than its work."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of, string_buffers

from .column import LabelColumn

MOST_PACKED_SETS = 512
_MOST_UNITED = 1024


class Dictionaries:
    """Several end to end. That of `name` has the `strings` from `firsts[numbers[name]]` to the next first."""

    def __init__(
        self, strings: pa.StringArray, firsts: NDArray[np.int64], numbers: Mapping[str, int]
    ) -> None:
        self.strings, self.firsts, self.numbers = strings, firsts, numbers
        self.buffers = string_buffers(strings)
        self._slices: dict[int, pa.StringArray] = {}

    def of(self, name: str) -> pa.StringArray:
        number = self.numbers[name]
        if number not in self._slices:
            first, end = self.firsts[number : number + 2].tolist()
            self._slices[number] = self.strings.slice(first, end - first)
        return self._slices[number]

    def text(self, name: str, code: int) -> str:
        (offsets, data), at = self.buffers, self.firsts.item(self.numbers[name]) + code
        return str(data[offsets.item(at) : offsets.item(at + 1)].data, "utf-8")


@dataclass(slots=True)
class PackedLabels:
    """`codes[n, i]` is set `i`'s code in the dictionary of `names[n]`, as in a column. `names` is sorted."""

    names: tuple[str, ...]
    codes: NDArray[np.int32]
    dictionaries: Dictionaries

    @classmethod
    def of_columns(cls, columns: Mapping[str, LabelColumn]) -> PackedLabels:
        """A copy of at least one, in the order of their names."""
        strings = pa.concat_arrays([column.values for column in columns.values()])
        firsts = offsets_of(np.array([len(column.values) for column in columns.values()]))
        dictionaries = Dictionaries(strings, firsts, dict(zip(columns, itertools.count())))
        return cls(tuple(columns), np.array([column.codes for column in columns.values()]), dictionaries)

    @classmethod
    def concatenate(cls, parts: Sequence[PackedLabels]) -> PackedLabels | None:
        """None where that would cost more than uniting only the columns that are read."""
        dictionaries = parts[0].dictionaries
        if all(part.dictionaries is dictionaries for part in parts):
            return cls(*_stacked(parts, [part.codes for part in parts]), dictionaries)
        return cls._with_own_values(parts) if sum(part.codes.size for part in parts) <= _MOST_UNITED else None

    @classmethod
    def _with_own_values(cls, parts: Sequence[PackedLabels]) -> PackedLabels:
        from promlake.model.dictionaries import dictionary_of_picked  # SQL's processes do without numba.

        (all_codes, values), first, renumbered = dictionary_of_picked([part.texts() for part in parts]), 0, []
        for part in parts:
            renumbered.append(all_codes[first : (first := first + part.codes.size)].reshape(part.codes.shape))
        names, codes = _stacked(parts, renumbered)
        shared = Dictionaries(values, np.array([0, len(values)]), dict.fromkeys(names, 0))
        return cls(names, codes, shared)

    def column(self, name: str) -> LabelColumn:
        return LabelColumn(self.codes[self.names.index(name)], self.dictionaries.of(name))

    def view(self, rows: NDArray[Any] | None, names: Collection[str] | None) -> PackedLabels:
        """Some of the sets, with some of the labels. None means all."""
        kept, codes = self.names, self.codes
        if names is not None:
            is_kept = list(map(names.__contains__, kept))
            kept, codes = tuple(itertools.compress(kept, is_kept)), codes.compress(is_kept, 0)
        return PackedLabels(kept, codes if rows is None else codes.take(rows, 1), self.dictionaries)

    def texts(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.uint8]]:
        """For each code a number, then the offsets and bytes of the strings that those number."""
        dictionaries = self.dictionaries
        firsts = dictionaries.firsts.take(list(map(dictionaries.numbers.__getitem__, self.names)))
        return self.codes + firsts.astype(np.int32)[:, None], *dictionaries.buffers


def _stacked(
    parts: Sequence[PackedLabels], matrices: Sequence[NDArray[np.int32]]
) -> tuple[tuple[str, ...], NDArray[np.int32]]:
    """All the parts' names, and their matrices side by side."""
    names = tuple(sorted({name for part in parts for name in part.names}))
    if all(part.names == names for part in parts):
        return names, np.concatenate(matrices, axis=1)
    codes, first = np.zeros((len(names), sum(matrix.shape[1] for matrix in matrices)), np.int32), 0
    for part, matrix in zip(parts, matrices, strict=True):
        codes[list(map(names.index, part.names)), first : first + matrix.shape[1]] = matrix
        first += matrix.shape[1]
    return names, codes
