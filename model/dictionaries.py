"""Sorted dictionaries of strings, joined and trimmed in one kernel call.

Arrow needs several calls for that, which costs more than the work itself for a dashboard's few series.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of, string_buffers, strings_of
from promlake.common.jit import I32, I64, U8, I32x2D, MutI32, MutU8, brief_kernel, helper, kernel

# A matrix of numbers, and the offsets and bytes of the strings that they number.
Picked = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.uint8]]


def unite_dictionaries(
    codes: NDArray[np.int32], sizes: NDArray[np.int64], dictionaries: pa.StringArray
) -> pa.StringArray:
    """The values in use, and "", sorted and distinct. `codes` are renumbered in place.

    Both inputs hold several columns, end to end. `sizes` has each one's count of codes, then of values.
    The first value is "". Only a lone column's values have to be sorted.
    """
    return _united(codes, sizes, *string_buffers(dictionaries))


def dictionary_of_picked(picks: Sequence[Picked]) -> tuple[NDArray[np.int32], pa.StringArray]:
    """The codes of all the picked strings in turn, and their dictionary, which stays reserved."""
    count, size_bytes = 0, 0
    for numbers, offsets, _ in picks:
        count, size_bytes = count + numbers.size, size_bytes + _picked_bytes(numbers, offsets)
    with work.holding(3 * size_bytes):
        all_offsets, data, done = np.zeros(count + 2, np.int32), np.empty(size_bytes, np.uint8), 1
        for picked in picks:
            done = _append_picked(*picked, done, all_offsets, data)
        # As a column of its own, the "" makes the values be sorted.
        codes = np.arange(count, dtype=np.int32)
        values = _united(codes, np.array([0, 1, count, count]), all_offsets, data)
    work.reserve(values.get_total_buffer_size())
    return codes, values


def _united(
    codes: NDArray[np.int32], sizes: NDArray[np.int64], offsets: NDArray[np.int32], data: NDArray[np.uint8]
) -> pa.StringArray:
    most = min(len(offsets) - 1, len(codes)) + 1
    out_offsets, out = np.empty(most + 1, np.int32), np.empty(len(data), np.uint8)
    scratch = np.zeros(len(offsets) - 1, np.int32), np.empty(2 * most, np.int32)
    count = _unite(codes, sizes, offsets, data, *scratch, out_offsets, out)
    return strings_of(out_offsets[: count + 1].copy(), out[: out_offsets[count]].copy())


def positions_in(dictionary: pa.StringArray, wanted: pa.StringArray) -> NDArray[np.int32]:
    """-1 for a string that it lacks."""
    positions = np.empty(len(wanted), np.int32)
    _find_all(*string_buffers(dictionary), *string_buffers(wanted), positions)
    return positions


def column_of_pairs(
    offsets: NDArray[np.int64],
    pairs: NDArray[np.int32],
    names: pa.StringArray,
    values: pa.StringArray,
    name: str,
) -> tuple[NDArray[np.int32], pa.StringArray]:
    """The codes and the dictionary of one label of `LabelRows`."""
    codes, wanted = np.empty(len(offsets) - 1, np.int32), np.empty(len(names), np.int32)
    numbers, text = np.zeros(len(names), np.int32), np.frombuffer(name.encode(), np.uint8)
    count = _find_label(offsets, pairs, *string_buffers(names), text, numbers, wanted, codes)
    found = pa.concat_arrays([pa.array([""], pa.string()), values.take(arrow_of(wanted[:count]))])
    # As a column of its own, the "" makes the values be sorted.
    return codes, unite_dictionaries(codes, np.array([0, 1, len(codes), count]), found)


@brief_kernel
def _picked_bytes(numbers: I32x2D, offsets: I32) -> int:
    size_bytes = 0
    for number in numbers.flat:
        size_bytes += offsets[number + 1] - offsets[number]
    return size_bytes


@kernel
def _append_picked(
    numbers: I32x2D, offsets: I32, data: U8, done: int, out_offsets: MutI32, out: MutU8
) -> int:
    """After `done` strings. Returns how many there are then."""
    for number in numbers.flat:
        start, at, size = offsets[number], out_offsets[done], offsets[number + 1] - offsets[number]
        for k in range(size):
            out[at + k] = data[start + k]
        out_offsets[done + 1], done = at + size, done + 1
    return done


@brief_kernel
def _find_label(
    offsets: I64,
    pairs: I32,
    name_offsets: I32,
    names: U8,
    name: U8,
    numbers: MutI32,
    wanted: MutI32,
    codes: MutI32,
) -> int:
    """List the pairs with that name, and give each set its pair's place in the list, or -1."""
    count = 0
    for pair in range(len(numbers)):
        is_same = name_offsets[pair + 1] - name_offsets[pair] == len(name)
        for k in range(len(name) if is_same else 0):
            is_same &= names[name_offsets[pair] + k] == name[k]
        if is_same:
            wanted[count] = pair
            numbers[pair] = count = count + 1
    for row in range(len(codes)):
        codes[row] = -1
        for at in range(offsets[row], offsets[row + 1]):
            if numbers[pairs[at]]:
                codes[row] = numbers[pairs[at]] - 1
                break
    return count


@helper
def compare_strings(a_offsets: I32, a: U8, i: np.int32 | int, b_offsets: I32, b: U8, j: int) -> int:
    """Negative if string `i` of the first sorts before string `j` of the second."""
    a_start, b_start = np.uint64(a_offsets[i]), np.uint64(b_offsets[j])
    a_length, b_length = a_offsets[i + 1] - a_offsets[i], b_offsets[j + 1] - b_offsets[j]
    for k in range(np.uint64(min(a_length, b_length))):
        if a[a_start + k] != b[b_start + k]:
            return -1 if a[a_start + k] < b[b_start + k] else 1
    return a_length - b_length


@helper
def find_string(offsets: I32, data: U8, wanted_offsets: I32, wanted: U8, i: int) -> int:
    """The position of wanted string `i` in a dictionary, or -1."""
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) >> 1
        order = compare_strings(offsets, data, middle, wanted_offsets, wanted, i)
        if order == 0:
            return middle
        low, high = (middle + 1, high) if order < 0 else (low, middle)
    return -1


@brief_kernel
def _find_all(offsets: I32, data: U8, wanted_offsets: I32, wanted: U8, positions: MutI32) -> None:
    for i in range(len(positions)):
        positions[i] = find_string(offsets, data, wanted_offsets, wanted, i)


@kernel
def _unite(
    codes: MutI32,
    sizes: I64,
    offsets: I32,
    data: U8,
    numbers: MutI32,
    order: MutI32,
    out_offsets: MutI32,
    out: MutU8,
) -> int:
    """`numbers` is zeroed scratch, one for each value. The halves of `order` take turns in a merge sort."""
    first_code = first_value = 0
    for column in range(0, len(sizes), 2):
        for i in range(np.uint64(first_code), np.uint64(first_code + sizes[column])):
            codes[i] += first_value
            numbers[np.uint64(codes[i])] = 1
        first_code, first_value = first_code + sizes[column], first_value + sizes[column + 1]
    used = 0
    for value in range(len(numbers)):
        if numbers[value]:
            order[used] = value
            used += 1
    source, target, width = 0, len(order) // 2, 1 if len(sizes) > 2 else used
    while width < used:
        for low in range(source, source + used, 2 * width):
            middle, high = min(low + width, source + used), min(low + 2 * width, source + used)
            left, right = low, middle
            is_mixed = (
                middle < high
                and compare_strings(offsets, data, order[middle - 1], offsets, data, order[middle]) > 0
            )
            for at in range(low - source + target, high - source + target):
                if left == middle or (
                    is_mixed
                    and right < high
                    and compare_strings(offsets, data, order[right], offsets, data, order[left]) < 0
                ):
                    order[at] = order[right]
                    right += 1
                else:
                    order[at] = order[left]
                    left += 1
        source, target, width = target, source, 2 * width
    count, previous = 1, np.int32(0)
    out_offsets[0] = out_offsets[1] = 0
    for at in range(source, source + used):
        entry = order[at]
        if compare_strings(offsets, data, previous, offsets, data, entry):
            start, end = np.uint64(offsets[entry]), np.uint64(out_offsets[count])
            for k in range(np.uint64(offsets[entry + 1] - offsets[entry])):
                out[end + k] = data[start + k]
            out_offsets[count + 1] = out_offsets[count] + offsets[entry + 1] - offsets[entry]
            count, previous = count + 1, entry
        numbers[entry] = count - 1
    for row in range(len(codes)):
        codes[row] = numbers[np.uint64(codes[row])]
    return count
