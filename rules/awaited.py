"""Keeps the labels of overdue series, so that each is decoded and hashed once however long it is awaited."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cramjam
import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from promlake.common.arrays import arrow_of, numpy_of
from promlake.common.lazy import lazy
from promlake.common.packing import pack, unpack
from promlake.model.labels import LabelRows, LabelTable

from .doubts import LabelSets
from .lineage import SharedLabels

_MOST_PARTS = 32


class _Part:
    """Label sets, compressed: a whole fleet's may be awaited, and each question about them is asked once."""

    def __init__(self, rows: LabelRows) -> None:
        fields = {"offsets": rows.offsets, "pairs": rows.pairs, "names": rows.names, "values": rows.values}
        self._packed = bytes(cramjam.zstd.compress(b"".join(pack(fields)), level=1))
        self._hashes: dict[SharedLabels, NDArray[np.uint64]] = {}
        self._lose_their_node: dict[SharedLabels, bool] = {}

    def hashes(self, shared: SharedLabels) -> NDArray[np.uint64]:
        if shared not in self._hashes:
            self._hashes[shared] = self._unpacked().hashes(shared).copy()
        return self._hashes[shared]

    def lose_their_node(self, shared: SharedLabels) -> bool:
        if shared not in self._lose_their_node:
            self._lose_their_node[shared] = self._unpacked().lose_their_node(shared)
        return self._lose_their_node[shared]

    @lazy
    def nodes(self) -> NDArray[np.object_]:
        return self._unpacked().nodes

    def _unpacked(self) -> LabelSets:
        return LabelSets(LabelRows(**unpack(memoryview(cramjam.zstd.decompress(self._packed)))))


@dataclass(frozen=True, slots=True, eq=False)
class Awaited:
    """Some of the label sets of `parts`, which are numbered one after another."""

    parts: Sequence[_Part]
    rows: NDArray[np.int32]

    def hashes(self, shared: SharedLabels) -> NDArray[np.uint64]:
        return np.concatenate([part.hashes(shared) for part in self.parts]).take(self.rows)

    def lose_their_node(self, shared: SharedLabels) -> bool:
        return any(part.lose_their_node(shared) for part in self.parts)

    def nodes(self) -> NDArray[np.object_]:
        return np.concatenate([part.nodes for part in self.parts]).take(self.rows)


class LabelStock:
    """The labels of the series that one selector has had overdue."""

    def __init__(self) -> None:
        self._parts: tuple[_Part, ...] = ()
        self._keys = np.empty(0, np.uint64)

    def awaited(self, keys: NDArray[np.uint64], labels: LabelTable, rows: NDArray[np.int64]) -> Awaited:
        """The series with these keys, which are those `rows` of the table."""
        if len(self._parts) == _MOST_PARTS or len(self._keys) > 2 * len(labels):
            self._parts, self._keys = (), self._keys[:0]
        found = pc.index_in(arrow_of(keys), value_set=arrow_of(self._keys))
        positions = numpy_of(found.fill_null(-1), np.int32).copy()
        if len(new := np.flatnonzero(positions < 0)):
            positions[new] = len(self._keys) + np.arange(len(new))
            self._parts += (_Part(labels.take(rows[new]).to_rows()),)
            self._keys = np.concatenate([self._keys, keys[new]])
        return Awaited(self._parts, positions)
