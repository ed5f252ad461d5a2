"""Grouping, ordering and reshaping label sets, by their integer codes.

Long work here stops with the request that the thread works for: see `common.work`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import numpy_of, offsets_of
from promlake.model.labels import (
    FEW_NAMES,
    METRIC_NAME,
    MOST_PACKED_SETS,
    PAIR_BYTES,
    LabelColumn,
    LabelRows,
    LabelTable,
    PackedLabels,
    sorted_dictionary,
)
from promlake.model.strong_fingerprint import label_set_hashes

from .kernels.hashing import number_columns, number_keys

# What an operation that changes a value's meaning drops.
METADATA = (METRIC_NAME, "__type__", "__unit__")
# With delayed name removal, this label, whose name no real one can have, marks the series that will lose
# their metadata. Grouping and matching ignore it.
DROP_MARK = ""

NO_LABELS = LabelTable.from_columns(1, {})

_LARGEST_KEY = 2**62
_FEW_ROWS = 256
KEYS_PER_CALL = 1 << 18
# A name as a Python string, in a tuple and a set.
_NAME_BYTES = 150


class Groups(NamedTuple):
    """Each row's group, numbered by first appearance, and each group's first row."""

    ids: NDArray[np.int64]
    firsts: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.firsts)

    @property
    def are_single(self) -> bool:
        return len(self.firsts) == len(self.ids)

    def sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.ids, minlength=self.size)

    def members(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Offsets, and the rows in group order."""
        return offsets_of(self.sizes()), stable_order(self.ids)


def stable_order(keys: NDArray[Any]) -> NDArray[np.int64]:
    """A stable argsort, several times as fast as NumPy's. No key is negative or above `_key_room`."""
    bits = len(keys).bit_length()
    packed = keys.astype(np.int64) << bits | np.arange(len(keys))
    packed.sort()
    return packed & (1 << bits) - 1


def _key_room(size: int) -> int:
    return _LARGEST_KEY >> size.bit_length()


def group_keys(keys: NDArray[np.int64], bound: int = _LARGEST_KEY) -> Groups:
    """`bound`, if given, is above every key, and none is negative."""
    are_small = bound <= 4 * len(keys) + 1024
    table = np.zeros(bound if are_small else 2 << len(keys).bit_length(), np.int32)
    ids, firsts = np.empty(len(keys), np.int64), np.empty(min(len(keys), bound), np.int64)
    count = 0
    for first in range(0, len(keys), KEYS_PER_CALL):
        if first:
            work.checkpoint()
        count = number_keys(
            keys, are_small, table, ids, firsts, first, min(first + KEYS_PER_CALL, len(keys)), count
        )
    return Groups(ids, firsts[:count].copy())


def group_codes(size: int, columns: Iterable[tuple[NDArray[Any], int]]) -> Groups:
    """By several columns, each with a bound above its codes. It stops reading them once all rows differ."""
    keys, bound = np.zeros(size, np.int64), 1
    for codes, radix in columns if size > 1 else ():
        if bound * radix > _LARGEST_KEY:
            groups = group_keys(keys, bound)
            if groups.are_single:
                return groups
            keys, bound = groups.ids, groups.size
        if radix > 1:
            keys *= radix
            keys += codes
            bound *= radix
    return group_keys(keys, bound)


def group(labels: LabelTable, names: Iterable[str], marks_count: bool = False) -> Groups:
    """Rows that agree on these labels. `DROP_MARK` is ignored unless `marks_count`."""
    if labels.packed:
        return _group_packed(labels.packed.view(None, set(names)).codes)
    wanted = sorted(name for name in set(names) if labels.has(name) and (marks_count or name != DROP_MARK))
    if len(wanted) > FEW_NAMES and (sparse := labels.view(names=wanted)).is_sparse:
        return _group_by_hash(sparse)

    def columns() -> Iterator[tuple[NDArray[Any], int]]:
        for name in wanted:
            work.checkpoint()
            column = labels.read(name)
            yield column.codes, len(column.values)

    return group_codes(labels.size, columns())


def _group_packed(codes: NDArray[np.int32]) -> Groups:
    size = codes.shape[1]
    ids, firsts = np.empty(size, np.int64), np.empty(size, np.int64)
    return Groups(
        ids, firsts[: number_columns(codes, np.zeros(2 << size.bit_length(), np.int32), ids, firsts)]
    )


def _group_by_hash(labels: LabelTable) -> Groups:
    with work.holding(64 * labels.size):
        halves = np.empty((2, labels.size), np.uint64)
        for first, rows in labels.passes():
            halves[:, first : first + len(rows)] = label_set_hashes(rows).T
        groups = [group_keys(half.view(np.int64)) for half in halves]
        return group_codes(labels.size, [(half.ids, half.size) for half in groups])


def names_without(labels: LabelTable, unwanted: Collection[str]) -> list[str]:
    unwanted = frozenset(unwanted)
    return [name for name in labels.names if name not in unwanted]


def are_constant(labels: LabelTable, names: Iterable[str]) -> bool:
    """Whether every row has the same values for these labels."""
    if labels.packed and labels.size:
        for name in set(labels.names).intersection(names):
            listed = labels.packed.codes[labels.names.index(name)].tolist()
            if listed.count(listed[0]) < len(listed):
                return False
        return True
    names = [name for name in names if labels.has(name) and name != DROP_MARK] if labels.size > 1 else []
    if len(names) > FEW_NAMES:
        return group(labels, names).size == 1
    for name in names:
        codes = labels.read(name).codes
        if (codes != codes[0]).any():
            return False
    return True


def take(labels: LabelTable, rows: NDArray[Any], names: Iterable[str] | None = None) -> LabelTable:
    """Unlike `LabelTable.take`, it does not make a large table keep its columns."""
    return labels.view(rows, None if names is None else {*names, DROP_MARK}, LabelTable.read)


def without(labels: LabelTable, unwanted: Collection[str]) -> LabelTable:
    return labels.view(None, set(labels.names).difference(unwanted), LabelTable.read)


def detached(labels: LabelTable, room_bytes: float) -> tuple[LabelTable, int] | None:
    """A copy that keeps no selection or index file alive, and its size. None if it needs more room."""
    if labels.is_sparse:
        if labels.text_bytes(PAIR_BYTES).sum() > room_bytes:
            return None
        rows = labels.to_rows()
        size_bytes = rows.size_bytes + 16 * len(rows.pairs) + _NAME_BYTES * len(labels.names)
        return LabelTable.from_rows(rows), size_bytes
    columns, size_bytes = {}, 0
    for name in labels.names:
        column = labels.column(name)
        if size_bytes + column.codes.nbytes + column.used_bytes() > room_bytes:
            return None
        column = column.detached()
        if len(column.values) > 1:
            columns[name] = column
            size_bytes += column.size_bytes
    if labels.size <= MOST_PACKED_SETS and 0 < len(columns) <= FEW_NAMES:
        return LabelTable.from_packed(PackedLabels.of_columns(columns)), size_bytes
    return LabelTable.from_columns(labels.size, columns), size_bytes


def constant_column(size: int, value: str) -> LabelColumn:
    return LabelColumn(np.ones(size, np.int32), pa.array(["", value], pa.string()))


def sorted_order(labels: LabelTable) -> NDArray[np.int64]:
    """The rows in Prometheus's order, which compares label sets as sorted lists of (name, value).

    So a missing label sorts after every value, unless the set has no later label either.
    """
    if labels.size < 2:
        return np.arange(labels.size)
    if labels.is_sparse:
        return _sorted_by_row(labels.to_rows())
    if labels.names and labels.packed:
        return _sorted_codes(labels.packed.codes[::-1])
    if labels.names and labels.size <= _FEW_ROWS:
        return _sorted_codes(np.array([labels.column(name).codes for name in reversed(labels.names)]))
    words: list[NDArray[np.int64]] = []
    scale = room = _key_room(labels.size)
    has_later = np.zeros(labels.size, np.bool_)
    for name in reversed(labels.names):
        work.checkpoint()
        column = labels.column(name)
        codes, radix = column.codes, len(column.values) + 1
        if radix == 2:
            continue
        if np.count_nonzero(codes) == len(codes):
            has_later[:] = True
        else:
            codes = np.where(has_later & (codes == 0), radix - 1, codes)
            has_later |= column.codes != 0
        if scale * radix > room:
            words.append(np.zeros(labels.size, np.int64))
            scale = 1
        words[-1] += codes * np.int64(scale)
        scale *= radix
    order = np.arange(labels.size)
    for word in words:
        work.checkpoint()
        order = order[stable_order(word[order])]
    return order


def _sorted_codes(keys: NDArray[np.int32]) -> NDArray[np.int64]:
    """They have a row for each label, from the last to the first."""
    if np.count_nonzero(keys) < keys.size:
        is_absent = keys == 0
        keys = np.where(is_absent & ~np.logical_and.accumulate(is_absent), np.iinfo(np.int32).max, keys)
    return np.lexsort(keys)


def _sorted_by_row(rows: LabelRows) -> NDArray[np.int64]:
    """Each set becomes a string of its pairs' ranks, high byte first, and the strings are sorted."""
    with work.holding(4 * rows.size_bytes + PAIR_BYTES * len(rows.names)):
        names, (values, distinct) = sorted_dictionary(rows.names)[0], sorted_dictionary(rows.values)
        work.checkpoint()
        ranks = np.unique(names.astype(np.int64) * len(distinct) + values, return_inverse=True)[1]
        buffers = [None, pa.py_buffer(4 * rows.offsets), pa.py_buffer(ranks.astype(">u4")[rows.pairs])]
        work.checkpoint()
        return numpy_of(
            pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)), np.int64
        )
