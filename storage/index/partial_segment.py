"""An index segment of which only the pieces that queries use are read, from a disk or from a bucket."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, expand_ranges, string_buffers
from promlake.common.packing import unpack
from promlake.model.labels import ONLY_EMPTY, LabelColumn, LabelRows, PackedLabels
from promlake.model.matchers import Selector

from .segment import Segment
from .segment_kernels import FIRST_BIT, FIRST_COLUMN, FIRST_ROW, NAME, WIDTH
from .series_files import HEADER_BYTES
from .sparse_file import Ranges, SparseFile

# For up to this many rows only their own label values are read; for more, whole dictionaries.
FEW_ROWS = 512
# Matching rows this close together are read as one run.
_RUN_GAP_ROWS = 256


class PartialSegment(Segment):
    """Rows must come from `match`. Their ids, fingerprints and hours are reached only through methods.

    Reading up to `cheap_bytes` more is taken to cost less than another read.
    """

    def __init__(
        self, name: str, day: int, file: SparseFile, hours: NDArray[np.uint32], cheap_bytes: int
    ) -> None:
        self._file, self._cheap_bytes = file, cheap_bytes
        self._read_dictionaries: set[str] = set()
        content = np.frombuffer(file.memory, np.uint8)
        # The list of arrays fits the first chunk.
        file.need(file.ranges_of(content, 0, None if len(content) <= cheap_bytes else 1))
        fields = unpack(file.memory[HEADER_BYTES:])
        tables: list[Any] = [*string_buffers(fields["names"]), fields["first_pairs"], fields["blocks"]]
        label_tables = _label_tables(fields)
        if sum(table.nbytes for table in label_tables) <= cheap_bytes:
            tables += label_tables
        file.need(*map(file.ranges_of, tables))
        super().__init__(name, day, fields, hours)

    @property
    def size_bytes(self) -> int:
        lookup_bytes = 8 * len(self) * ("_lookup_table" in vars(self))
        return self._file.loaded_bytes + 12 * len(self._run_hours) + lookup_bytes

    def set_hours(self, hours: NDArray[np.uint32]) -> None:
        """Kept as runs of equal hours, since a query over a year holds a segment for each day."""
        self._run_ends = np.append((hours[1:] != hours[:-1]).nonzero()[0], len(hours) - 1)
        self._run_hours = hours[self._run_ends]
        self.any_hours = int(np.bitwise_or.reduce(self._run_hours))
        self.common_hours = int(np.bitwise_and.reduce(self._run_hours))

    def hours_of(self, rows: NDArray[np.int64]) -> NDArray[np.uint32]:
        return self._run_hours[self._run_ends.searchsorted(rows)]

    def ids_of(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        self._need_rows(self.ids, rows)
        return super().ids_of(rows)

    def fingerprints_of(self, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
        self._need_rows(self.fingerprints, rows)
        return super().fingerprints_of(rows)

    def values(self, name: str) -> pa.StringArray:
        if self._lacks_dictionary(name):
            first_pairs = self.fields["first_pairs"][self._name_numbers[name] :]
            self._need_values(first_pairs[:1], first_pairs[1:2])
            self._read_dictionaries.add(name)
        return super().values(name)

    def match(self, selectors: Sequence[Selector]) -> NDArray[np.int64]:
        rows = super().match(selectors)
        if self._lacks_rows(rows):
            self._need_runs(*self._runs(rows))
        return rows

    def column(self, name: str, rows: NDArray[np.int64]) -> LabelColumn:
        if len(rows) > FEW_ROWS or not self._lacks_large_dictionary(name):
            return super().column(name, rows)
        codes = self.codes(name, rows)
        used = np.unique(codes[codes > 0])
        self._need_pairs(pairs := self._first_pair(name) + used)
        values = pa.concat_arrays([ONLY_EMPTY, self.fields["values"].take(arrow_of(pairs))])
        return LabelColumn(used.searchsorted(codes, "right").astype(np.int32), values)

    def label_rows(self, *, with_metric: bool = True) -> LabelRows:
        self._file.need(*map(self._file.ranges_of, [*_label_tables(self.fields), self.fields["words"]]))
        return super().label_rows(with_metric=with_metric)

    def look_up(self, fingerprints: NDArray[np.uint64], found_ids: NDArray[np.int64]) -> None:
        self._file.need(self._file.ranges_of(self.ids), self._file.ranges_of(self.fingerprints))
        super().look_up(fingerprints, found_ids)

    def rows_of(self, fingerprints: NDArray[np.uint64]) -> NDArray[np.int64]:
        """These rows do not come from `match`, so it all has to be read."""
        self._file.need(self._file.ranges_of(np.frombuffer(self._file.memory, np.uint8)))
        return super().rows_of(fingerprints)

    def _packed(self, rows: NDArray[np.int64]) -> PackedLabels | None:
        """Only once queries have read the dictionaries of all their labels."""
        if (packed := super()._packed(rows)) is None:
            return None
        is_read = self._file.is_whole or self._read_dictionaries.issuperset(packed.names)
        # Another query may have just found them damaged, and replaced them.
        return packed if is_read and packed.dictionaries is self._dictionaries else None

    def _lacks_rows(self, rows: NDArray[np.int64]) -> bool:
        return len(rows) > 0 and not self._file.is_whole

    def _need_rows(self, array: NDArray[Any], rows: NDArray[np.int64]) -> None:
        if self._lacks_rows(rows):
            first, end = rows.min(), rows.max() + 1
            is_dense = end - first <= 2 * len(rows)
            self._file.need(self._file.ranges_of(array, *((first, end) if is_dense else (rows, rows + 1))))

    def _lacks_dictionary(self, name: str) -> bool:
        return not self._file.is_whole and name in self._name_numbers and name not in self._read_dictionaries

    def _lacks_large_dictionary(self, name: str) -> bool:
        return self._lacks_dictionary(name) and 32 * self.count_values(name) > self._cheap_bytes

    def _first_pair(self, name: str) -> np.int64:
        return np.int64(self.fields["first_pairs"][self._name_numbers[name]])

    def _need_pairs(self, numbers: NDArray[Any]) -> None:
        if not self._file.is_whole:
            self._need_values(numbers, numbers + 1)

    def _need_values(self, first_pairs: NDArray[np.int64], end_pairs: NDArray[np.int64]) -> None:
        file, (offsets, text) = self._file, string_buffers(self.fields["values"])
        file.need(file.ranges_of(offsets, first_pairs, end_pairs + 1))
        file.need(file.ranges_of(text, offsets[first_pairs], offsets[end_pairs]))

    def _need_columns(self, blocks: NDArray[np.int64], names: Sequence[int]) -> None:
        if self._file.is_whole:
            return
        file, first_columns = self._file, self.fields["blocks"][:, FIRST_COLUMN]
        file.need(file.ranges_of(self.fields["columns"], first_columns[blocks], first_columns[blocks + 1]))
        if names:
            file.need(self._words_of(blocks, np.zeros_like(blocks), self._block_sizes[blocks], names))

    def _runs(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first and end row of runs that cover these rows, each within a block."""
        block_cuts = rows.searchsorted(self.fields["blocks"][:, FIRST_ROW])
        cuts = np.union1d(np.flatnonzero(np.diff(rows) > _RUN_GAP_ROWS) + 1, block_cuts)
        return rows[cuts[:-1]], rows[cuts[1:] - 1] + 1

    def _need_runs(self, firsts: NDArray[np.int64], ends: NDArray[np.int64], *more: Ranges) -> None:
        """The codes of all their labels."""
        first_rows = self.fields["blocks"][:, FIRST_ROW]
        blocks = first_rows.searchsorted(firsts, "right") - 1
        self._file.need(self._words_of(blocks, firsts - first_rows[blocks], ends - first_rows[blocks]), *more)

    def _words_of(
        self,
        blocks: NDArray[np.int64],
        firsts: NDArray[np.int64],
        ends: NDArray[np.int64],
        names: Sequence[int] | None = None,
    ) -> Ranges:
        """Where the codes of these labels, or of all, lie for a run of rows counted within each block."""
        first_columns = self.fields["blocks"][:, FIRST_COLUMN]
        counts = first_columns[blocks + 1] - first_columns[blocks]
        columns = self.fields["columns"][expand_ranges(first_columns[blocks], counts)]
        is_wanted = columns[:, WIDTH] > 0
        if names is not None:
            is_wanted &= (columns[:, NAME, None] == np.array(names)).any(axis=1)
        first_bits, end_bits = (
            (columns[:, FIRST_BIT] + rows.repeat(counts) * columns[:, WIDTH])[is_wanted]
            for rows in (firsts, ends)
        )
        return self._file.ranges_of(self.fields["words"], first_bits // 32, (end_bits + 31) // 32)


def _label_tables(fields: Mapping[str, Any]) -> list[NDArray[Any]]:
    return [*string_buffers(fields["values"]), fields["columns"]]
