"""Views between Arrow and NumPy, and small array operations that several modules share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

StringBuffers = tuple[NDArray[np.int32], NDArray[np.uint8]]


def arrow_of(values: NDArray[Any]) -> pa.Array:
    """A view of a numeric array. Unlike `pa.array`, it never imports pandas."""
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def text_scalar(text: str) -> pa.StringScalar:
    """Without the type, Arrow tries to import dateutil on every call, which takes half a millisecond."""
    return pa.scalar(text, pa.string())


def numpy_of(array: pa.Array, dtype: Any) -> NDArray[Any]:
    """A read-only view of a fixed-width array's values, whatever its nulls."""
    if len(array) == 0:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def strings_of(offsets: NDArray[np.int32], data: NDArray[np.uint8]) -> pa.StringArray:
    """A view of bytes as strings; the caller knows them to be UTF-8."""
    return pa.Array.from_buffers(
        pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )


def string_buffers(strings: pa.StringArray) -> StringBuffers:
    """The offsets and the bytes that they point into."""
    if len(strings) == 0:
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    _, offsets, data = strings.buffers()
    return (
        np.frombuffer(offsets, np.int32, len(strings) + 1, strings.offset * 4),
        np.frombuffer(data or b"", np.uint8),
    )


def offsets_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each of some consecutive runs starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Every position in each range, one range after another."""
    offsets = offsets_of(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def consecutive_ranges(numbers: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The first and end of each unbroken run in some rising numbers."""
    if not len(numbers):
        return []
    breaks = np.flatnonzero(np.diff(numbers) > 1)
    firsts, lasts = numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)]
    return list(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True))


def ranges_within(offsets: NDArray[Any], room: int) -> Iterator[tuple[int, int]]:
    """Cut consecutive runs into ranges of at most `room` in all. Only a range of one may be larger."""
    if len(offsets) > 1 and offsets[-1] - offsets[0] <= room:
        yield 0, len(offsets) - 1
        return
    first, offsets = 0, offsets.astype(np.int64, copy=False)
    while first < len(offsets) - 1:
        end = max(int(offsets.searchsorted(offsets[first] + room, "right")) - 1, first + 1)
        yield first, end
        first = end
