"""An index segment in a bucket, of which only the pieces that queries use are fetched."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, expand_ranges, string_buffers
from promlake.common.packing import unpack
from promlake.model.labels import METRIC_NAME, ONLY_EMPTY, LabelColumn, LabelRows
from promlake.model.matchers import Selector
from promlake.storage.index.segment import Segment
from promlake.storage.index.segment_kernels import FIRST_BIT, FIRST_COLUMN, FIRST_ROW, NAME, WIDTH
from promlake.storage.index.series_files import HEADER_BYTES, decode_hours

from . import keys
from .documents import PublishedIndex
from .object_cache import ObjectCache
from .sparse_object import Ranges, SparseObject

# Up to this size, fetching everything costs less than the round trips that would save some of it.
WHOLE_BYTES = 128 * 1024
# For up to this many rows only their own label values are fetched; for more, whole dictionaries.
_FEW_ROWS = 512
# Matching rows this close together are fetched as one run.
_RUN_GAP_ROWS = 256


class FetchedSegment(Segment):
    """Its arrays lie in zeroed memory that is filled in as needed. Rows must come from `match`."""

    def __init__(
        self, objects: ObjectCache, writer_id: str, day: int, name: str, index: PublishedIndex
    ) -> None:
        key = keys.index_key(writer_id, day, name)
        file = self._file = SparseObject(objects, writer_id, key, index)
        content = np.frombuffer(file.memory, np.uint8)
        # The list of arrays fits the first chunk.
        file.need(file.ranges_of(content, 0, None if len(content) <= WHOLE_BYTES else 1))
        fields = unpack(memoryview(file.memory)[HEADER_BYTES:])
        self._value_offsets, self._value_text = string_buffers(fields["values"])
        tables: list[Any] = [*string_buffers(fields["names"]), fields["first_pairs"], fields["blocks"]]
        self._label_tables: list[NDArray[Any]] = [self._value_offsets, self._value_text, fields["columns"]]
        if sum(table.nbytes for table in self._label_tables) <= WHOLE_BYTES:
            tables += self._label_tables
        file.need(*(file.ranges_of(table) for table in tables))
        super().__init__(name, day, fields)
        self.set_hours(decode_hours(index.hours, key))
        self.values(METRIC_NAME)

    @property
    def size_bytes(self) -> int:
        return len(self._file.memory) + 12 * len(self)

    def values(self, name: str) -> pa.StringArray:
        if self._lacks_dictionary(name):
            first_pairs = self.fields["first_pairs"][self._name_numbers[name] :]
            self._need_values(first_pairs[:1], first_pairs[1:2])
        return super().values(name)

    def match(self, selectors: Sequence[Selector]) -> NDArray[np.int64]:
        rows = super().match(selectors)
        if len(rows) and not self._file.is_whole:
            self._need_rows(rows)
        return rows

    def names_used(self, rows: NDArray[np.int64]) -> list[str]:
        """Their values are mostly asked for next, one label at a time, so they are fetched together now."""
        names = super().names_used(rows)
        lacking = [name for name in names if len(rows) <= _FEW_ROWS and self._lacks_dictionary(name)]
        if lacking:
            pairs = np.concatenate([self._first_pair(name) + self._codes(name, rows) for name in lacking])
            self._need_values(pairs, pairs + 1)
        return names

    def column(self, name: str, rows: NDArray[np.int64]) -> LabelColumn:
        if len(rows) > _FEW_ROWS or not self._lacks_dictionary(name):
            return super().column(name, rows)
        codes = self._codes(name, rows)
        used = np.unique(codes[codes > 0])
        pairs = self._first_pair(name) + used
        self._need_values(pairs, pairs + 1)
        values = pa.concat_arrays([ONLY_EMPTY, self.fields["values"].take(arrow_of(pairs))])
        return LabelColumn(used.searchsorted(codes, "right").astype(np.int32), values)

    def label_rows(self, *, with_metric: bool = True) -> LabelRows:
        self._file.need(*map(self._file.ranges_of, [*self._label_tables, self.fields["words"]]))
        return super().label_rows(with_metric=with_metric)

    def pairs(self, numbers: NDArray[Any]) -> tuple[pa.StringArray, NDArray[np.int64]]:
        if len(numbers) and not self._file.is_whole:
            self._need_values(numbers.astype(np.int64), numbers.astype(np.int64) + 1)
        return super().pairs(numbers)

    def _lacks_dictionary(self, name: str) -> bool:
        return not self._file.is_whole and name in self._name_numbers and name not in self._values

    def _first_pair(self, name: str) -> np.int64:
        return np.int64(self.fields["first_pairs"][self._name_numbers[name]])

    def _need_values(self, first_pairs: NDArray[np.int64], end_pairs: NDArray[np.int64]) -> None:
        file, offsets = self._file, self._value_offsets
        file.need(file.ranges_of(offsets, first_pairs, end_pairs + 1))
        file.need(file.ranges_of(self._value_text, offsets[first_pairs], offsets[end_pairs]))

    def _need_columns(self, blocks: NDArray[np.int64], names: Sequence[int]) -> None:
        if self._file.is_whole:
            return
        file, first_columns = self._file, self.fields["blocks"][:, FIRST_COLUMN]
        file.need(file.ranges_of(self.fields["columns"], first_columns[blocks], first_columns[blocks + 1]))
        if names:
            file.need(self._words_of(blocks, np.zeros_like(blocks), self._block_sizes[blocks], names))

    def _need_rows(self, rows: NDArray[np.int64]) -> None:
        """Their ids, fingerprints and codes."""
        first_rows = self.fields["blocks"][:, FIRST_ROW]
        cuts = np.union1d(np.flatnonzero(np.diff(rows) > _RUN_GAP_ROWS) + 1, rows.searchsorted(first_rows))
        firsts, ends = rows[cuts[:-1]], rows[cuts[1:] - 1] + 1
        blocks = first_rows.searchsorted(firsts, "right") - 1
        self._file.need(
            self._file.ranges_of(self.ids, firsts, ends),
            self._file.ranges_of(self.fingerprints, firsts, ends),
            self._words_of(blocks, firsts - first_rows[blocks], ends - first_rows[blocks]),
        )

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
