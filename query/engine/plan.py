"""A query's operators and the labels of their answer, which can serve run after run.

Nearly all of planning is work on labels, and its outcome is row numbers. Those hold for as long as the
selectors find the same series. So a plan that is kept forgets all labels but the answer's, which it copies.
It then keeps no index file alive, and its size is known.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from promlake.common.lazy import lazy
from promlake.model.labels import LabelColumn, LabelTable

from . import labelsets
from .blocks import Rows
from .context import Context, Overwrite, Source
from .labelsets import DROP_MARK
from .operators.base import Operator, PlanNode, RangeVector, Windows
from .operators.renaming import drop_marked_metadata
from .operators.selectors import Stored

# For each place in the query that overwrites labels, the values that they had.
Overwritten = dict[tuple[int, int], tuple[str, ...]]

# The Python objects of a node, and those around an array.
_NODE_BYTES, _ARRAY_BYTES = 700, 120
# For each row of the answer: its place in the order, and the last answer's rows as they came and as sorted.
_ROW_BYTES = 24


class LabelsForgotten(Exception):
    """A run needs more labels than a kept plan has, mostly to word a note or an error."""


class _Forgotten:
    """Stands in for a table of labels."""

    __slots__ = ("names", "size")

    def __init__(self, labels: LabelTable) -> None:
        self.size, self.names = labels.size, labels.names

    def __len__(self) -> int:
        return self.size

    def column(self, name: str) -> LabelColumn:
        if name in self.names:
            raise LabelsForgotten
        return LabelColumn.absent(self.size)

    def __getattr__(self, name: str) -> Any:
        raise LabelsForgotten


class Plan:
    """One run at a time may use it. Its figures are for any thread."""

    def __init__(self, root: Operator | RangeVector, is_sorted: bool) -> None:
        context = root.context
        self.root, self._is_sorted = root, is_sorted
        self.labels = drop_marked_metadata(root.labels) if DROP_MARK in root.labels.names else root.labels
        self.subquery_points, self.reads_histograms = context.subquery_points, context.reads_histograms
        self._overwrites, self._notes = context.overwrites, context.notes.positions
        self._last_answer: tuple[bytes, LabelTable, Rows] | None = None
        self._leaves: list[tuple[Stored, int]] = []
        self._lock = threading.Lock()

    @lazy
    def order(self) -> Rows | None:
        """Of all the rows, if the answer is sorted."""
        return labelsets.sorted_order(self.labels) if self._is_sorted else None

    @lazy
    def overwritten(self) -> Overwritten | None:
        """None if series that differ in such a value might end up with the same labels."""
        return _overwritten_values(self._overwrites)

    @lazy
    def nodes(self) -> list[PlanNode]:
        found: dict[PlanNode, None] = {}
        pending: list[PlanNode] = [self.root]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += node.inputs
        return list(found)

    def answer(self, rows: Rows, are_in_order: bool) -> tuple[LabelTable, Rows]:
        """These rows' labels, and the rows, in the answer's order. The same rows get the same table again."""
        key = rows.tobytes()
        if self._last_answer is None or self._last_answer[0] != key:
            labels = labelsets.take(self.labels, rows)
            if self._is_sorted and not are_in_order:
                order = labelsets.sorted_order(labels)
                labels, rows = labels.take(order), rows[order]
            self._last_answer = key, labels, rows
        return self._last_answer[1:]

    def detach(self, sources: Sequence[Source], room_bytes: float) -> int | None:
        """Make it fit to keep, after its first run. Returns its size, or None if it cannot be kept."""
        if not all(node.can_be_kept for node in self.nodes):
            return None
        size_bytes = sum(_NODE_BYTES + _array_bytes(vars(node).values()) for node in self.nodes)
        size_bytes += self.labels.size * (_ROW_BYTES + 8 * len(self.labels.names))
        if size_bytes > room_bytes or not (copy := labelsets.detached(self.labels, room_bytes - size_bytes)):
            return None
        self._leaves = [(node, sources.index(node.source)) for node in self.nodes if isinstance(node, Stored)]
        if self._is_sorted:
            _ = self.overwritten
        self.labels, self._last_answer, self._overwrites = copy[0], None, []
        for node in self.nodes:
            if isinstance(node, Operator | Windows):
                node.labels = cast(LabelTable, _Forgotten(node.labels))
        self._end_run()
        return size_bytes + copy[1]

    @contextmanager
    def running_for(self, context: Context, sources: Sequence[Source]) -> Iterator[bool]:
        """For a detached plan. Gives False if another run has it."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            for node in self.nodes:
                node.context = context
            for leaf, number in self._leaves:
                leaf.read_from(sources[number])
            if self._notes:
                context.notes.merge(self._notes)
            yield True
        finally:
            self._end_run()
            self._lock.release()

    def _end_run(self) -> None:
        for node in self.nodes:
            node.end_run()
            del node.context


def _array_bytes(values: Iterable[object]) -> int:
    """Of the arrays among them, and in their tuples."""
    size_bytes = 0
    for value in values:
        if isinstance(value, np.ndarray):
            size_bytes += _ARRAY_BYTES + value.nbytes
        elif isinstance(value, LabelColumn):
            size_bytes += value.size_bytes
        elif isinstance(value, tuple):
            size_bytes += _array_bytes(value)
    return size_bytes


def _overwritten_values(overwrites: Iterable[Overwrite]) -> Overwritten | None:
    found: Overwritten = {}
    for position, labels, names in overwrites:
        if labels.size:
            if not labelsets.are_constant(labels, names):
                return None
            columns = (labels.read(name) for name in names)
            values = tuple(column.values[int(column.codes[0])].as_py() for column in columns)
            if found.setdefault(position, values) != values:
                return None
    return found
