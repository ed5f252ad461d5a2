"""A series' key: its labels as bytes that sort as a block's index does.

Each name and value is ended by a zero, and one is added to its bytes. UTF-8 has no byte 255.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, strings_of
from promlake.common.jit import U8, MutU8, helper
from promlake.model.labels import LabelRows, LabelTable
from promlake.model.matchers import Selector, matching_rows

from .binary import binary_buffers

# Says which of some keys to read.
KeyFilter = Callable[[pa.LargeBinaryArray], NDArray[np.bool_]]


@helper
def put_key_part(out: MutU8, at: int, data: U8, start: int, end: int) -> int:
    for k in range(end - start):
        out[at + k] = min(data[start + k] + 1, 255)
    out[at + end - start] = 0
    return at + end - start + 1


def key_of(labels: Mapping[str, str]) -> bytes:
    parts = (text.encode() for pair in sorted(labels.items()) for text in pair)
    return b"".join(bytes(byte + 1 for byte in part) + b"\0" for part in parts)


def labels_of(keys: pa.LargeBinaryArray) -> LabelRows:
    offsets, data = binary_buffers(keys)
    ends = np.flatnonzero(data == 0)
    texts = strings_of(np.append(0, ends - np.arange(len(ends))).astype(np.int32), data[data != 0] - 1)
    pairs = np.arange(len(ends) // 2, dtype=np.int32)
    names, values = (texts.take(arrow_of(2 * pairs + half)) for half in (0, 1))
    return LabelRows(ends.searchsorted(offsets) // 2, pairs, names, values)


def selected(keys: pa.LargeBinaryArray, selector: Selector) -> NDArray[np.bool_]:
    if not selector:
        return np.ones(len(keys), np.bool_)
    names = {matcher.name for matcher in selector}
    return matching_rows(LabelTable(len(keys), names, labels_of(keys).column), selector)


def sorted_by_key(tables: Iterable[pa.Table]) -> pa.Table:
    """Rows with the same key keep their order."""
    table = pa.concat_tables(tables)
    return table.take(pc.sort_indices(table["key"]))


def merged_by_key(streams: Iterable[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Merges streams that are sorted by key, holding one table of each.

    A key's rows come out in one table, in the order of the streams, if no stream splits them.
    """
    sources = [filter(len, stream) for stream in streams]
    tables = [next(source, None) for source in sources]
    while last_keys := [table["key"][-1].as_py() for table in tables if table is not None]:
        bound, parts = min(last_keys), []
        for number, table in enumerate(tables):
            if table is None:
                continue
            if table["key"][-1].as_py() == bound:
                parts.append(table)
                tables[number] = next(sources[number], None)
            elif count := bisect.bisect_right(table["key"], bound, hi=len(table) - 1, key=_as_bytes):
                parts.append(table[:count])
                tables[number] = table[count:]
        yield parts[0] if len(parts) == 1 else sorted_by_key(parts)


def _as_bytes(key: pa.Scalar) -> bytes:
    return key.as_py()


def starts_a_series(keys: pa.LargeBinaryArray) -> NDArray[np.bool_]:
    """Which of these sorted keys differ from the one before."""
    return np.append(True, pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False))
