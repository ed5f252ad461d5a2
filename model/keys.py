"""Series keys, (metric, id), in the order that files hold them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import offsets_of
from promlake.common.jit import I32, I64, MutI32, MutI64, U64x2D, kernel
from promlake.common.lazy import lazy

from .labels import LabelColumn

# Python orders strings by code point, which for UTF-8 is also Parquet's byte order.
Key = tuple[str, int]
_FEW_KEYS = 512


@dataclass
class Keys:
    """Sorted and without repeats."""

    metrics: LabelColumn
    ids: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, position: int) -> Key:
        names, starts = self.metric_runs
        return names[bisect.bisect_right(starts, position % len(self.ids)) - 1], int(self.ids[position])

    @lazy
    def span(self) -> tuple[Key, Key]:
        """The first key and the last."""
        return self[0], self[-1]

    @classmethod
    def none(cls) -> Keys:
        return cls(LabelColumn.absent(0), np.empty(0, np.int64))

    @classmethod
    def of_metric(cls, name: str, metrics: LabelColumn, ids: NDArray[np.int64]) -> Keys:
        """At least one, all known to have that metric."""
        keys = cls(metrics, ids)
        vars(keys).update(
            metric_runs=([name], [0, len(ids)]), span=((name, ids.item(0)), (name, ids.item(-1)))
        )
        return keys

    @lazy
    def listed(self) -> list[Key]:
        """For a few."""
        (names, starts), ids, listed = self.metric_runs, self.ids.tolist(), list[Key]()
        for name, first, end in zip(names, starts, starts[1:], strict=False):
            listed += zip(itertools.repeat(name), ids[first:end])
        return listed

    def take(self, rows: NDArray[Any] | slice) -> Keys:
        return Keys(self.metrics.take(rows), self.ids[rows])

    def count_before(self, key: Key) -> int:
        names, starts = self.metric_runs
        run = bisect.bisect_left(names, key[0])
        if run == len(names) or names[run] != key[0]:
            return starts[run]
        return starts[run] + int(self.ids[starts[run] : starts[run + 1]].searchsorted(key[1]))

    def count_through(self, key: Key) -> int:
        return self.count_before((key[0], key[1] + 1))

    @lazy
    def metric_runs(self) -> tuple[list[str], list[int]]:
        """The metrics, and where the keys of each start and the last one's end."""
        codes = self.metrics.codes
        if len(codes) == 0:
            return [], [0]
        if codes[0] == codes[-1]:
            return [self.metrics.values[int(codes[0])].as_py()], [0, len(codes)]
        starts = np.concatenate(([0], np.flatnonzero(codes[1:] != codes[:-1]) + 1))
        return self.metrics.take(starts).to_strings().to_pylist(), [*starts.tolist(), len(codes)]


def unite(sources: Sequence[Keys]) -> tuple[Keys, list[NDArray[np.int64]]]:
    """Every key once, and for each source where its keys went."""
    if not sources:
        return Keys.none(), []
    # An id belongs to one metric, and the runs of an hour mostly hold the same series.
    if all(np.array_equal(source.ids, sources[0].ids) for source in sources[1:]):
        return sources[0], [np.arange(len(sources[0]))] * len(sources)
    metrics = LabelColumn.concatenate([source.metrics for source in sources])
    ids = np.concatenate([source.ids for source in sources])
    bounds = offsets_of(np.array([len(source) for source in sources]))
    targets, united_ids, united_codes = np.empty_like(ids), np.empty_like(ids), np.empty_like(metrics.codes)
    count = _merge_keys(metrics.codes, ids, bounds[:-1].copy(), bounds[1:], targets, united_codes, united_ids)
    united = Keys(LabelColumn(united_codes[:count], metrics.values), united_ids[:count])
    return united, [targets[first:end] for first, end in itertools.pairwise(bounds.tolist())]


def merge_distinct(sources: Sequence[Keys]) -> tuple[Keys, NDArray[np.int64]] | None:
    """A quick `unite`, and each key's position in the sources, for a few different keys of one metric."""
    sizes = [len(source.ids) for source in sources]
    if not all(sizes) or not 0 < sum(sizes) <= _FEW_KEYS:
        return None
    if len(names := {key[0] for source in sources for key in source.span}) > 1:
        return None
    ids = np.concatenate([source.ids for source in sources])
    if len(set(ids.tolist())) < len(ids):
        return None
    order, metrics = ids.argsort(), sources[0].metrics
    column = LabelColumn(metrics.codes[:1].repeat(len(ids)), metrics.values)
    return Keys.of_metric(names.pop(), column, ids[order]), order


def group_fingerprints(fingerprints: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Number the distinct fingerprints as they appear: each row's number, and each number's first row."""
    count = len(fingerprints)
    groups, firsts = np.empty(count, np.int64), np.empty(count, np.int64)
    distinct = _group(fingerprints, np.zeros(table_size(count), np.int32), groups, firsts)
    return groups, firsts[:distinct]


def table_size(entries: int) -> int:
    """A power of two that leaves an open-addressing table at most two thirds full."""
    return 1 << (entries * 3 // 2 + 8).bit_length()


@kernel
def _merge_keys(
    codes: I32, ids: I64, cursors: MutI64, ends: I64, targets: MutI64, out_codes: MutI32, out_ids: MutI64
) -> int:
    count, beyond = 0, 1 << 62
    while True:
        # Find the source with the least key, then take from it all that precedes the runner-up.
        best, code, key, next_code, next_key = -1, beyond, beyond, beyond, beyond
        for source in range(len(cursors)):
            at = cursors[source]
            if at == ends[source]:
                continue
            if count and ids[at] == out_ids[count - 1] and codes[at] == out_codes[count - 1]:
                targets[at] = count - 1
                at += 1
                cursors[source] = at
                if at == ends[source]:
                    continue
            if codes[at] < code or (codes[at] == code and ids[at] < key):
                best, next_code, next_key, code, key = source, code, key, codes[at], ids[at]
            elif codes[at] < next_code or (codes[at] == next_code and ids[at] < next_key):
                next_code, next_key = codes[at], ids[at]
        if best < 0:
            return count
        at = cursors[best]
        while True:
            targets[at], out_codes[count], out_ids[count] = count, codes[at], ids[at]
            count += 1
            at += 1
            if at == ends[best] or codes[at] > next_code or (codes[at] == next_code and ids[at] >= next_key):
                break
        cursors[best] = at


@kernel
def _group(fingerprints: U64x2D, table: MutI32, groups: MutI64, firsts: MutI64) -> int:
    mask, count = len(table) - 1, 0
    for row in range(len(fingerprints)):
        low, high = fingerprints[row, 0], fingerprints[row, 1]
        at = np.int64(low) & mask
        while table[at]:
            first = firsts[table[at] - 1]
            if fingerprints[first, 0] == low and fingerprints[first, 1] == high:
                break
            at = (at + 1) & mask
        if table[at] == 0:
            firsts[count] = row
            count += 1
            table[at] = count
        groups[row] = table[at] - 1
    return count
