"""Arithmetic and comparison between two vectors.

A series' signature is its values of the labels that are matched on. The side where signatures must be unique
(`one`) is held in memory, in a slot for each signature, and the other side (`many`) streams past it.
Twins are series of `one` that share a signature. They are an error only if they have values at the same step.
"""

import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common.arrays import expand_ranges, offsets_of
from promlake.common.errors import ExecutionError
from promlake.model.labels import METRIC_NAME, LabelTable, format_labels
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT, Cells, present
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels.moves import mark_present, overlay
from promlake.query.engine.labelsets import DROP_MARK, METADATA, Groups
from promlake.query.promql.nodes import (
    ARITHMETIC_OPERATORS,
    COMPARISON_OPERATORS,
    Binary,
    Cardinality,
    VectorMatching,
)

from .base import Operator, Task, then
from .gather import Holding, held_cell_bytes
from .operations import apply
from .renaming import SAME_LABELS, OneAtATime, crowded_slots, drop_metadata, rename

_IMPLICIT_MANY = "multiple matches for labels: many-to-one matching must be explicit (group_left/group_right)"
_AMBIGUOUS_GROUP = "multiple matches for labels: grouping labels must ensure unique matches"
# A row's key, number and place in the hash table.
_GROUPING_BYTES = 40


def signature_names(labels: LabelTable, matching: VectorMatching) -> list[str]:
    if matching.on:
        return list(matching.labels)
    return labelsets.names_without(labels, {METRIC_NAME, DROP_MARK, *matching.labels})


def signatures(first: Operator, second: Operator, matching: VectorMatching) -> tuple[Rows, Rows, int]:
    """Each side's signatures, and how many the first has: those are numbered first."""
    both = LabelTable.concatenate([first.labels, second.labels])
    with first.context.meter.holding(both.size * _GROUPING_BYTES):
        groups = labelsets.group(both, signature_names(both, matching))
    first.context.checkpoint()
    size = first.labels.size
    return groups.ids[:size], groups.ids[size:], int(np.searchsorted(groups.firsts, size))


class _Held(NamedTuple):
    """The unique side. With churn a slot has several rows: `owners` says which one filled each cell."""

    block: Block
    owners: NDArray[np.int32]
    clashes: NDArray[np.int64]
    live_variants: NDArray[np.bool_]
    matched: NDArray[np.bool_]


class Join(Operator):
    """A signature's rows on the unique side may differ in the labels to be copied: those are its variants.

    There is an output row for each matched row of the other side and each variant of its signature. Their
    labels may repeat.
    """

    def __init__(self, node: Binary, matching: VectorMatching, many: Operator, one: Operator) -> None:
        self._node, self._matching, self._many, self._one = node, matching, many, one
        one_signatures, many_signatures, count = signatures(one, many, matching)
        matched = np.flatnonzero(many_signatures < count)
        self._has_twins = count < one.labels.size
        # Twins are an error even where nothing matches them, so they get a slot too.
        is_needed = np.bincount(one_signatures, minlength=count) > 1
        is_needed[many_signatures[matched]] = True
        self._slot_count = int(np.count_nonzero(is_needed))
        slots = np.where(is_needed, np.cumsum(is_needed) - 1, -1)
        self._one_slots = slots[one_signatures]
        self._many_slots = np.full(many.labels.size, -1)
        self._many_slots[matched] = slots[many_signatures[matched]]

        one.context.checkpoint()
        one_rows = self._find_variants()
        one.context.checkpoint()
        starts = self._variant_offsets[self._many_slots[matched]]
        fan_out = self._variant_offsets[self._many_slots[matched] + 1] - starts
        one.context.meter.reserve(32 * int(fan_out.sum()) + 16 * (many.labels.size + one.labels.size))
        # A row's output for variant `v` is at `_row_shifts[row] + v`.
        self._row_shifts = np.zeros(many.labels.size, np.int64)
        self._row_shifts[matched] = offsets_of(fan_out)[:-1] - starts
        self.many_rows = np.repeat(matched, fan_out)
        one.context.checkpoint()
        labels = self._output_labels(one_rows[expand_ranges(starts, fan_out)])
        super().__init__(one.context, labels, many, one)
        self.held_bytes_per_step += self._slot_count * (held_cell_bytes(one) + 4 * self._has_twins)
        self.max_rows_per_step = min(many.max_rows_per_step, len(matched))
        self._exclusive_slots, self._exclusive_count = np.empty(0, np.int64), 0
        self._lock = threading.Lock()

    def forbid_shared_matches(self, groups: Groups) -> None:
        """Fail if two output rows of a group match at one step, even where the comparison then drops them."""
        crowded, self._exclusive_slots = crowded_slots(groups)
        self._exclusive_count = len(crowded)
        self.held_bytes_per_step += len(crowded)

    def signature_groups(self) -> Groups:
        return labelsets.group_keys(self._many_slots[self.many_rows], self._slot_count)

    def _find_variants(self) -> Rows:
        """Number the variants, slot by slot, and return a row of each."""
        rows = np.flatnonzero(self._one_slots >= 0)
        rows = rows[labelsets.stable_order(self._one_slots[rows])]
        keys = [(self._one_slots[rows], self._slot_count)]
        if self._has_twins and self._matching.include:
            copied = labelsets.group(self._one.labels, self._matching.include)
            keys.append((copied.ids[rows], copied.size))
        variants = labelsets.group_codes(len(rows), keys)
        self._variants = np.full(self._one.labels.size, -1)
        self._variants[rows] = variants.ids
        firsts = rows[variants.firsts]
        self._variant_offsets = offsets_of(np.bincount(self._one_slots[firsts], minlength=self._slot_count))
        return firsts

    def _output_labels(self, one_rows: Rows) -> LabelTable:
        matching, names = self._matching, set(self._many.labels.names) - {DROP_MARK}
        if self._node.op in ARITHMETIC_OPERATORS:
            names -= set(METADATA)
        if matching.cardinality is Cardinality.ONE_TO_ONE:
            names = names & set(matching.labels) if matching.on else names - set(matching.labels)
        own = self._many.labels.view(self.many_rows, names - set(matching.include), LabelTable.read)
        if not matching.include:
            return own
        return own.overlaid(self._one.labels.view(one_rows, matching.include, LabelTable.read))

    def tasks(self, grid: Grid) -> Iterator[Task]:
        if not self._many.labels.size or not self._one.labels.size:
            # Both sides are still evaluated, for their warnings and errors.
            for side in (self._many, self._one):
                for _ in side.blocks(grid):
                    pass
            return
        with Holding(self.context) as holding:
            held = self._hold(grid, holding)
            tasks = self._many.tasks(grid)
            if (held.clashes[:, 0] >= 0).any():
                tasks = then(tasks, functools.partial(self._refuse_twins, held))
            live = np.flatnonzero(held.live_variants)
            live_offsets = np.searchsorted(live, self._variant_offsets)
            pair_up = functools.partial(self._pair_up, live, live_offsets)
            if np.diff(live_offsets).max(initial=0) <= 1:
                yield from then(tasks, lambda block: self._combine(held, block, *pair_up(block), False))
                return
            for block in self.context.in_order(tasks):
                positions, variants = pair_up(block)
                for first, end in self.context.row_ranges(0, len(positions), grid.size):
                    yield functools.partial(
                        self._combine, held, block, positions[first:end], variants[first:end], True
                    )

    def _hold(self, grid: Grid, holding: Holding) -> _Held:
        cells = holding.cells(self._slot_count, grid.size)
        owners = holding.zeros(np.int32, self._slot_count if self._has_twins else 0, grid.size)
        clashes = np.full((grid.size, 2), -1)
        live = np.full(self._variant_offsets[-1], not self._has_twins)
        for block in self._one.blocks(grid):
            slots = self._one_slots[block.rows]
            if (slots < 0).any():
                block, slots = block.take(slots >= 0), slots[slots >= 0]
            if self._has_twins:
                overlay(holding.adopt(block), block.rows, slots, cells, owners, clashes)
                live[self._variants[block.rows[present(block.cells).any(axis=1)]]] = True
            else:
                cells[slots] = holding.adopt(block)
        whole = Block(np.arange(len(cells)), cells, holding.histograms())
        return _Held(whole, owners, clashes, live, holding.zeros(np.bool_, self._exclusive_count, grid.size))

    def _pair_up(self, live: Rows, live_offsets: Rows, block: Block) -> tuple[Rows, Rows]:
        """Positions in the block, each with a variant that has values in this slice."""
        slots = self._many_slots[block.rows]
        positions = np.flatnonzero(slots >= 0)
        starts = live_offsets[slots[positions]]
        fan_out = live_offsets[slots[positions] + 1] - starts
        return np.repeat(positions, fan_out), live[expand_ranges(starts, fan_out)]

    def _combine(self, held: _Held, block: Block, positions: Rows, variants: Rows, must_split: bool) -> Block:
        rows = block.rows[positions]
        slots = self._many_slots[rows]
        if self._matching.cardinality is Cardinality.ONE_TO_MANY:
            cells, histograms = apply(self.context, self._node, held.block, slots, block, positions)
        else:
            cells, histograms = apply(self.context, self._node, block, positions, held.block, slots)
        if must_split:
            self._split(held, slots, variants, cells)
        outputs = self._row_shifts[rows] + variants
        if self._exclusive_count:
            matches = np.where(present(block.cells[positions]), held.block.cells[slots], ABSENT)
            if must_split:
                self._split(held, slots, variants, matches)
            with self._lock:
                if mark_present(matches, self._exclusive_slots[outputs], held.matched):
                    is_one_to_one = self._matching.cardinality is Cardinality.ONE_TO_ONE
                    raise ExecutionError(_IMPLICIT_MANY if is_one_to_one else _AMBIGUOUS_GROUP)
        return Block(outputs, cells, histograms)

    def _split(self, held: _Held, slots: Rows, variants: Rows, cells: Cells) -> None:
        """Leave each row only the steps at which its own variant fills the slot."""
        shared = np.flatnonzero(np.diff(self._variant_offsets)[slots] > 1)
        is_own = self._variants[held.owners[slots[shared]]] == variants[shared, None]
        cells[shared] = np.where(is_own, cells[shared], ABSENT)

    def _refuse_twins(self, held: _Held, block: Block) -> Block:
        """Twins on the unique side matter at the steps where the other side is not empty."""
        steps = np.flatnonzero((held.clashes[:, 0] >= 0) & present(block.cells).any(axis=0))
        if not len(steps):
            return block
        twins = labelsets.take(labelsets.without(self._one.labels, (DROP_MARK,)), held.clashes[steps[0]])
        later, earlier = twins.to_dicts()
        signature = {name: later[name] for name in signature_names(twins, self._matching) if name in later}
        side = "left" if self._matching.cardinality is Cardinality.ONE_TO_MANY else "right"
        raise ExecutionError(
            f"found duplicate series for the match group {format_labels(signature)} "
            f"on the {side} hand-side of the operation: [{format_labels(later)}, {format_labels(earlier)}];"
            "many-to-many matching not allowed: matching labels must be unique on one side"
        )


def join(node: Binary, matching: VectorMatching, left: Operator, right: Operator) -> Operator:
    many, one = (right, left) if matching.cardinality is Cardinality.ONE_TO_MANY else (left, right)
    result: Operator
    result = joined = Join(node, matching, many, one)
    message = _AMBIGUOUS_GROUP
    lost = {*matching.include, *labelsets.names_without(many.labels, joined.labels.names)}
    may_repeat = DROP_MARK in many.labels.names or not labelsets.are_constant(many.labels, lost)
    is_filter = node.op in COMPARISON_OPERATORS and not node.return_bool
    if matching.cardinality is Cardinality.ONE_TO_ONE:
        message = SAME_LABELS
        joined.context.checkpoint()
        groups = joined.signature_groups()
        if groups.are_single:
            may_repeat &= not lost.isdisjoint(signature_names(many.labels, matching))
        elif is_filter:
            joined.forbid_shared_matches(groups)
        else:
            result = OneAtATime(result, groups, _IMPLICIT_MANY)
    elif is_filter and may_repeat:
        both = joined.signature_groups(), labelsets.group(joined.labels, joined.labels.names)
        joined.forbid_shared_matches(
            labelsets.group_codes(joined.labels.size, [(g.ids, g.size) for g in both])
        )
    if may_repeat:
        result = rename(result, result.labels, message=message)
    return drop_metadata(result) if node.return_bool else result
