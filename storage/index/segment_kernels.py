"""Kernels that build and read an index segment's bit-packed label columns.

Rows are cut into blocks of one metric. A block has a column for each label that its rows use. A column
stores `code - base` in `width` bits a row, so a label that is constant in the block costs nothing.
"""

import numpy as np

from promlake.common.cache_hints import will_read
from promlake.common.jit import (
    I32,
    I64,
    U32,
    Bools,
    I64x2D,
    Int,
    MutBools,
    MutI32,
    MutI32x2D,
    MutI64,
    MutI64x2D,
    MutU32,
    U64x2D,
    brief_kernel,
    helper,
    kernel,
)

FIRST_ROW, FIRST_COLUMN, METRIC = range(3)  # Fields of a block. One more row closes the last block.
NAME, BASE, WIDTH, FIRST_BIT = range(4)  # Fields of a column.
# Past this many labels, and twice what its series have, a block is closed. Otherwise series that each had
# their own label would cost quadratic space.
_BLOCK_LABELS = 64
# A lookup table entry holds a row number, and above it some of the fingerprint, to save reading most rows.
ROW_BITS = 21
_ROW_MASK = (1 << ROW_BITS) - 1
_LOOKUPS_AHEAD = 16


@kernel
def plan_columns(
    order: I64,
    metrics: I32,
    offsets: I64,
    pairs: I32,
    pair_names: I32,
    pair_codes: I32,
    seen: MutI64x2D,
    blocks: MutI64x2D,
    columns: MutI64x2D,
) -> tuple[int, int]:
    """Fill `blocks` and `columns`; return the number of blocks and of bits.

    `seen` is zeroed scratch: for each name, its count in the block and its least and greatest code.
    """
    block, column_end, bit_count, row = 0, 0, 0, 0
    while row < len(order):
        first_row, first_column, metric = row, column_end, metrics[order[row]]
        pair_count = 0
        while row < len(order) and metrics[order[row]] == metric:
            label_count = column_end - first_column
            if label_count > _BLOCK_LABELS and label_count * (row - first_row) > 2 * pair_count:
                break
            pair_count += offsets[order[row] + 1] - offsets[order[row]]
            for k in range(offsets[order[row]], offsets[order[row] + 1]):
                name, code = pair_names[pairs[k]], pair_codes[pairs[k]]
                if seen[name, 0] == 0:
                    seen[name, 1], seen[name, 2] = code, code
                    at = column_end
                    while at > first_column and columns[at - 1, NAME] > name:
                        columns[at, NAME] = columns[at - 1, NAME]
                        at -= 1
                    columns[at, NAME] = name
                    column_end += 1
                seen[name, 0] += 1
                seen[name, 1], seen[name, 2] = min(seen[name, 1], code), max(seen[name, 2], code)
            row += 1
        for column in range(first_column, column_end):
            name = columns[column, NAME]
            base = seen[name, 1] if seen[name, 0] == row - first_row else 0
            width = 0
            while (seen[name, 2] - base) >> width:
                width += 1
            columns[column, BASE], columns[column, WIDTH], columns[column, FIRST_BIT] = base, width, bit_count
            bit_count += width * (row - first_row)
            seen[name, 0] = 0
        blocks[block, FIRST_ROW], blocks[block, FIRST_COLUMN], blocks[block, METRIC] = (
            first_row,
            first_column,
            metric,
        )
        block += 1
    blocks[block, FIRST_ROW], blocks[block, FIRST_COLUMN], blocks[block, METRIC] = row, column_end, -1
    return block, bit_count


@kernel
def pack_columns(
    order: I64,
    offsets: I64,
    pairs: I32,
    pair_names: I32,
    pair_codes: I32,
    blocks: I64x2D,
    columns: I64x2D,
    column_of_name: MutI64,
    words: MutU32,
) -> None:
    for block in range(len(blocks) - 1):
        for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
            column_of_name[columns[column, NAME]] = column
        for row in range(blocks[block, FIRST_ROW], blocks[block + 1, FIRST_ROW]):
            for k in range(offsets[order[row]], offsets[order[row] + 1]):
                column = column_of_name[pair_names[pairs[k]]]
                bit = columns[column, FIRST_BIT] + (row - blocks[block, FIRST_ROW]) * columns[column, WIDTH]
                shifted = (pair_codes[pairs[k]] - columns[column, BASE]) << (bit & 31)
                words[bit >> 5] |= shifted & 0xFFFFFFFF
                words[(bit >> 5) + 1] |= shifted >> 32


@helper
def bits_at(words: U32, bit: int, width: int) -> Int:
    word = np.uint64(bit >> 5)
    both = np.int64(words[word]) | np.int64(words[word + np.uint64(1)]) << 32
    return (both >> (bit & 31)) & ((1 << width) - 1)


@helper
def _find_column(blocks: I64x2D, columns: I64x2D, block: int, name: int) -> int:
    low, high = blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]
    while low < high:
        middle = (low + high) >> 1
        if columns[middle, NAME] == name:
            return middle
        if columns[middle, NAME] < name:
            low = middle + 1
        else:
            high = middle
    return -1


@brief_kernel
def match_rows(
    blocks: I64x2D, columns: I64x2D, words: U32, candidates: I64, tests: I64x2D, accepts: Bools, out: MutI64
) -> int:
    """The rows of the candidate blocks that pass every test, which is a label's number and a `first`.

    Code `c` passes if `accepts[first + c]`. With a negative `first`, only the code `-first` does.
    """
    count = 0
    for block in candidates:
        first_row, size = blocks[block, FIRST_ROW], blocks[block + 1, FIRST_ROW] - blocks[block, FIRST_ROW]
        for m in range(len(tests)):
            column, first = _find_column(blocks, columns, block, tests[m, 0]), tests[m, 1]
            base, width = (0, 0) if column < 0 else (columns[column, BASE], columns[column, WIDTH])
            if first < 0:
                size *= base <= -first < base + (1 << width)
            elif width == 0:
                size *= accepts[first + base]
        listed = False
        for m in range(len(tests)):
            column, first = _find_column(blocks, columns, block, tests[m, 0]), tests[m, 1]
            if column < 0 or columns[column, WIDTH] == 0:
                continue
            first_bit, width = columns[column, FIRST_BIT], columns[column, WIDTH]
            lowest, kept = first + columns[column, BASE], 0
            for k in range(size):
                position = out[count + k] - first_row if listed else k
                place = lowest + bits_at(words, first_bit + position * width, width)
                if place == 0 if first < 0 else accepts[np.uint64(place)]:
                    out[count + kept] = first_row + position
                    kept += 1
            size, listed = kept, True
        if not listed:
            for k in range(size):
                out[count + k] = first_row + k
        count += size
    return count


@brief_kernel
def read_columns(
    blocks: I64x2D, columns: I64x2D, words: U32, block: int, rows: I64, names: MutI64, out: MutI32x2D
) -> int:
    """The numbers and the codes of the labels that some rows of one block have. Return how many those are."""
    count = 0
    for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
        width, is_used = columns[column, WIDTH], False
        for i in range(len(rows)):
            bit = columns[column, FIRST_BIT] + (rows[i] - blocks[block, FIRST_ROW]) * width
            out[count, i] = columns[column, BASE] + bits_at(words, bit, width)
            is_used |= out[count, i] > 0
        names[count] = columns[column, NAME]
        count += is_used
    return count


@brief_kernel
def read_column(blocks: I64x2D, columns: I64x2D, words: U32, name: int, rows: I64, out: MutI32) -> None:
    """The codes of one label for rising rows. `out` is zeroed."""
    i = 0
    for block in range(len(blocks) - 1):
        first_row, end_row = blocks[block, FIRST_ROW], blocks[block + 1, FIRST_ROW]
        if i == len(rows):
            return
        column = _find_column(blocks, columns, block, name) if rows[i] < end_row else -1
        while i < len(rows) and rows[i] < end_row:
            if column >= 0:
                width = columns[column, WIDTH]
                bit = columns[column, FIRST_BIT] + (rows[i] - first_row) * width
                out[i] = columns[column, BASE] + bits_at(words, bit, width)
            i += 1


@brief_kernel
def mark_names(blocks: I64x2D, columns: I64x2D, words: U32, rows: I64, used: MutBools) -> None:
    """Mark each label that any of the rising rows has."""
    end = 0
    for block in range(len(blocks) - 1):
        first = end
        while end < len(rows) and rows[end] < blocks[block + 1, FIRST_ROW]:
            end += 1
        if first == end:
            continue
        for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
            name, width, i = columns[column, NAME], columns[column, WIDTH], first
            while i < end and not used[name]:
                bit = columns[column, FIRST_BIT] + (rows[i] - blocks[block, FIRST_ROW]) * width
                used[name] = columns[column, BASE] + bits_at(words, bit, width) > 0
                i += 1


@kernel
def list_pairs(
    blocks: I64x2D,
    columns: I64x2D,
    words: U32,
    first_pairs: I64,
    skipped: int,
    rows: I64,
    row_blocks: I64,
    offsets: MutI64,
    pairs: MutI32,
) -> None:
    """Each row's pairs in name order, but for the label numbered `skipped`."""
    count = 0
    for i in range(len(rows)):
        block = row_blocks[i]
        for column in range(blocks[block, FIRST_COLUMN], blocks[block + 1, FIRST_COLUMN]):
            width = columns[column, WIDTH]
            bit = columns[column, FIRST_BIT] + (rows[i] - blocks[block, FIRST_ROW]) * width
            code = columns[column, BASE] + bits_at(words, bit, width)
            if code and columns[column, NAME] != skipped:
                pairs[count] = first_pairs[columns[column, NAME]] + code
                count += 1
        offsets[i + 1] = count


@helper
def _tag(high: np.uint64) -> Int:
    return (np.int64(high) & 0x7FF) << ROW_BITS


@kernel
def fill_lookup(fingerprints: U64x2D, table: MutU32) -> None:
    mask = len(table) - 1
    for row in range(len(fingerprints)):
        at = np.int64(fingerprints[row, 0]) & mask
        while table[at]:
            at = (at + 1) & mask
        table[at] = _tag(fingerprints[row, 1]) | (row + 1)


@brief_kernel
def look_up_ids(fingerprints: U64x2D, ids: I64, table: U32, wanted: U64x2D, found: MutI64) -> None:
    """Where `found` is still negative, fill in the id of the row with that fingerprint, if there is one.

    Without `ids`, fill in the row.
    """
    mask = len(table) - 1
    for i in range(len(wanted)):
        later = min(i + _LOOKUPS_AHEAD, len(wanted) - 1)
        if found[later] < 0:
            will_read(table, np.int64(wanted[later, 0]) & mask)
        at, tag = np.int64(wanted[i, 0]) & mask, _tag(wanted[i, 1])
        while found[i] < 0 and table[at]:
            row = (table[at] & _ROW_MASK) - 1
            if (
                table[at] - row - 1 == tag
                and fingerprints[row, 0] == wanted[i, 0]
                and fingerprints[row, 1] == wanted[i, 1]
            ):
                found[i] = ids[row] if len(ids) else row
            at = (at + 1) & mask
