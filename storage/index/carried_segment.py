"""The series of a segment that went on past midnight, as part of the next day's index.

Their labels are already encoded, so a new day costs them no strings, no hashing and no sorting.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common import durable
from promlake.common.arrays import arrow_of, offsets_of
from promlake.common.jit import I64, U32, I64x2D, MutBools, MutI64, MutI64x2D, MutU32, kernel
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Selector

from .segment import Segment, fingerprint_fields
from .segment_kernels import BASE, FIRST_BIT, FIRST_COLUMN, FIRST_ROW, METRIC, NAME, WIDTH, bits_at


class CarriedSegment(Segment):
    """It shares the arrays of `source`, and finds only the rows that are marked in `is_carried`."""

    def __init__(self, source: Segment) -> None:
        super().__init__(durable.unique_name(), source.day + 1, source.fields)
        self.source = source
        self.is_carried = np.zeros(len(source), np.bool_)

    def match(self, selectors: Sequence[Selector]) -> NDArray[np.int64]:
        rows = super().match(selectors)
        return rows[self.is_carried[rows]]

    def look_up(self, fingerprints: NDArray[np.uint64], found_ids: NDArray[np.int64]) -> None:
        rows = self.rows_of(fingerprints)
        is_found = (rows >= 0) & (found_ids < 0)
        found_ids[is_found] = self.ids[rows[is_found]]

    def rows_of(self, fingerprints: NDArray[np.uint64]) -> NDArray[np.int64]:
        rows = self.source.rows_of(fingerprints)
        return np.where(self.is_carried[rows], rows, -1)

    def compacted(self) -> Segment:
        """With the same name, and nothing of the other rows."""
        fields, rows = self.fields, np.flatnonzero(self.is_carried)
        if len(rows) == len(self):
            whole = Segment(self.name, self.day, fields)
            whole.same_series_as = self.source.name
            return whole
        first_pairs = fields["first_pairs"]
        cuts = rows.searchsorted(fields["blocks"][:, FIRST_ROW])
        is_used = np.zeros(first_pairs[-1], np.bool_)
        _mark_pairs(*self._columns, first_pairs, rows, cuts, is_used)
        # A label stays if a row has it, and its dictionary then starts with "" as before.
        is_used[first_pairs[:-1]] = False
        has_name = np.diff(offsets_of(is_used)[first_pairs]) > 0
        is_used[first_pairs[:-1]] = has_name
        new_pairs, new_names = offsets_of(is_used), offsets_of(has_name)
        blocks, columns, words = (np.zeros_like(array) for array in self._columns)
        block_count, bit_count = _pack_rows(
            *self._columns,
            first_pairs,
            rows,
            cuts,
            new_names,
            new_pairs,
            self._name_numbers.get(METRIC_NAME, -1),
            np.empty(len(rows), np.int64),
            blocks,
            columns,
            words,
        )
        kept = {
            "names": fields["names"].take(arrow_of(np.flatnonzero(has_name))),
            "first_pairs": new_pairs[first_pairs[np.append(has_name, True)]],
            "blocks": blocks[: block_count + 1],
            "values": fields["values"].take(arrow_of(np.flatnonzero(is_used))),
            "columns": columns[: blocks[block_count, FIRST_COLUMN]],
            "words": words[: bit_count // 32 + 2],
            "ids": self.ids_of(rows),
            **fingerprint_fields(self.fingerprints_of(rows)),
        }
        return Segment(self.name, self.day, kept)


@kernel
def _mark_pairs(
    blocks: I64x2D, columns: I64x2D, words: U32, first_pairs: I64, rows: I64, cuts: I64, is_used: MutBools
) -> None:
    """Block `b` has `rows[cuts[b]:cuts[b + 1]]`."""
    for block in range(len(blocks) - 1):
        first, end, first_row = cuts[block], cuts[block + 1], blocks[block, FIRST_ROW]
        for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
            first_bit, width = columns[column, FIRST_BIT], columns[column, WIDTH]
            lowest = first_pairs[columns[column, NAME]] + columns[column, BASE]
            for i in range(first, end if width else min(first + 1, end)):
                is_used[lowest + bits_at(words, first_bit + (rows[i] - first_row) * width, width)] = True


@kernel
def _pack_rows(
    blocks: I64x2D,
    columns: I64x2D,
    words: U32,
    first_pairs: I64,
    rows: I64,
    cuts: I64,
    new_names: I64,
    new_pairs: I64,
    metric_name: int,
    codes: MutI64,
    out_blocks: MutI64x2D,
    out_columns: MutI64x2D,
    out_words: MutU32,
) -> tuple[int, int]:
    """Fill the zeroed outputs as `plan_columns` and `pack_columns` would; return the blocks and the bits."""
    block_count, column_count, bit_count = 0, 0, 0
    for block in range(len(blocks) - 1):
        first, end, first_row = cuts[block], cuts[block + 1], blocks[block, FIRST_ROW]
        if first == end:
            continue
        out_blocks[block_count, FIRST_ROW], out_blocks[block_count, FIRST_COLUMN] = first, column_count
        for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
            name, first_bit, width = columns[column, NAME], columns[column, FIRST_BIT], columns[column, WIDTH]
            lowest, empty = first_pairs[name] + columns[column, BASE], new_pairs[first_pairs[name]]
            least, greatest = 1 << 62, 0
            for i in range(first, end if width else first + 1):
                pair = lowest + bits_at(words, first_bit + (rows[i] - first_row) * width, width)
                codes[i] = new_pairs[pair] - empty
                least, greatest = min(least, codes[i]), max(greatest, codes[i])
            if greatest == 0:
                continue
            if name == metric_name:
                out_blocks[block_count, METRIC] = least
            width = 0
            while (greatest - least) >> width:
                width += 1
            out_columns[column_count, NAME], out_columns[column_count, BASE] = new_names[name], least
            out_columns[column_count, WIDTH], out_columns[column_count, FIRST_BIT] = width, bit_count
            column_count += 1
            for i in range(first, end if width else first):
                shifted = (codes[i] - least) << (bit_count & 31)
                out_words[bit_count >> 5] |= shifted & 0xFFFFFFFF
                out_words[(bit_count >> 5) + 1] |= shifted >> 32
                bit_count += width
        block_count += 1
    out_blocks[block_count, FIRST_ROW], out_blocks[block_count, FIRST_COLUMN] = len(rows), column_count
    out_blocks[block_count, METRIC] = -1
    return block_count, bit_count
