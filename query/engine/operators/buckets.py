"""Quantiles and fractions of classic and native histograms."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from promlake.common import work
from promlake.common.arrays import offsets_of
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.query.engine import labelsets, notes
from promlake.query.engine.blocks import Block, Rows
from promlake.query.engine.cells import ABSENT, Cells, holds_float, holds_histogram
from promlake.query.engine.context import HISTOGRAM_WEIGHT
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms import estimates
from promlake.query.engine.kernels.buckets import NO_REPAIRS, estimate_classic
from promlake.query.promql.nodes import Expr

from .base import Operator, Scalar, Task, stack_values, then
from .gather import held_cell_bytes, materialised

_BOUND = "le"
_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|inf|infinity)", re.IGNORECASE
)
_NAN_NOTES = {
    estimates.NAN_RESULT: notes.QUANTILE_IS_NAN,
    estimates.NAN_SKEW: notes.QUANTILE_IS_SKEWED,
    estimates.NAN_EXCLUDED: notes.FRACTION_EXCLUDES_NAN,
}


def _bound(text: str) -> float:
    work.checkpoint()
    return float(text) if _NUMBER.fullmatch(text) else math.nan


class Question(NamedTuple):
    """A quantile, or the two ends of a fraction. `where` is the first of those in the query."""

    parameters: Sequence[Scalar]
    where: Expr


class _Asked(NamedTuple):
    parameters: Cells
    where: Expr
    grid: Grid


def _shifted(shift: int, block: Block) -> Block:
    return block._replace(rows=block.rows + shift)


class Estimated(Operator):
    """For each question in turn, one row for each label set without `le`.

    Floats with `le` are the buckets of their row's classic histogram, and a native histogram without `le`
    belongs to the same row. One with `le` keeps it, in a row of its own after those.
    """

    def __init__(self, argument: Expr, vector: Operator, questions: Sequence[Question]) -> None:
        context, labels = vector.context, vector.labels
        self._argument, self._vector, self._questions = argument, vector, questions
        names = labelsets.names_without(labels, (_BOUND,))
        groups = labelsets.group(labels, names)
        column = labels.compact_column(_BOUND)
        texts = column.values.to_pylist()
        parsed = np.array([_bound(text) for text in texts])
        bounds, ranks = parsed[column.codes], np.argsort(np.argsort(parsed))[column.codes]
        self._malformed = np.flatnonzero(np.isnan(bounds))
        members = np.flatnonzero(~np.isnan(bounds))
        context.checkpoint()
        self._members = members[np.argsort((groups.ids * len(parsed) + ranks)[members])]
        context.checkpoint()
        self._bounds = bounds[self._members]
        self._offsets = offsets_of(np.bincount(groups.ids[members], minlength=groups.size))
        self._groups = groups
        output = labelsets.take(labels, groups.firsts, names)
        self._bare = np.flatnonzero(column.codes == 0)
        self._bounded = np.flatnonzero(column.codes) if vector.may_hold_histograms else self._bare[:0]
        if len(self._bounded):
            output = LabelTable.concatenate([output, labelsets.take(labels, self._bounded)])
        self.rows_per_question = output.size
        if len(questions) > 1:
            output = labelsets.take(output, np.tile(np.arange(output.size), len(questions)))
        super().__init__(context, output, vector, *(each for asked in questions for each in asked.parameters))
        self.held_bytes_per_step += labels.size * held_cell_bytes(vector)
        self.may_hold_histograms = False

    def tasks(self, grid: Grid) -> Iterator[Task]:
        with materialised(self._vector, grid) as whole:
            self._note_malformed(whole)
            for number, question in enumerate(self._questions):
                shift = functools.partial(_shifted, number * self.rows_per_question)
                yield from then(self._answers(whole, grid, question), shift)

    def _answers(self, whole: Block, grid: Grid, question: Question) -> Iterator[Task]:
        asked = _Asked(stack_values(question.parameters, grid), question.where, grid)
        if len(asked.parameters) == 1:
            self.context.notes.check_quantiles(asked.parameters[0], question.where)
        rows_per_group = self._vector.labels.size // max(self._groups.size, 1) + 1
        weight = 1 if whole.histograms is None else HISTOGRAM_WEIGHT
        for first, end in self.context.row_ranges(0, self._groups.size, grid.size * rows_per_group * weight):
            yield functools.partial(self._estimate, whole, asked, first, end)
        if whole.histograms is not None:
            for first, end in self.context.row_ranges(0, len(self._bounded), grid.size * weight):
                yield functools.partial(self._estimate_bounded, whole, asked, first, end)

    def _estimate(self, whole: Block, asked: _Asked, first: int, end: int) -> Block:
        offsets = self._offsets[first : end + 1]
        bounds, counts = np.empty((2, offsets[-1] - offsets[0]))
        out, repairs = np.empty((end - first, whole.cells.shape[1])), np.tile(NO_REPAIRS, (end - first, 1))
        estimate_classic(
            whole.cells, offsets, self._members, self._bounds, asked.parameters, bounds, counts, repairs, out
        )
        if len(repaired := np.flatnonzero(repairs[:, 0])):
            self._note_repairs(self._groups.firsts[first + repaired], repairs[repaired], asked.grid)
        if whole.histograms is not None:
            groups = self._groups.ids[self._bare]
            natives = whole.take(self._bare[(groups >= first) & (groups < end)])
            positions = self._groups.ids[natives.rows] - first
            is_native = holds_histogram(natives.cells)
            is_mixed = is_native & holds_float(out[positions])
            self._note(notes.MIXED_CLASSIC_AND_NATIVE, natives.rows[is_mixed.any(axis=1)])
            unmixed = natives._replace(cells=np.where(is_mixed, ABSENT, natives.cells))
            out[positions] = np.where(is_native, self._estimate_natives(unmixed, asked), out[positions])
        return Block(np.arange(first, end), out)

    def _estimate_bounded(self, whole: Block, asked: _Asked, first: int, end: int) -> Block:
        cells = self._estimate_natives(whole.take(self._bounded[first:end]), asked)
        return Block(np.arange(first, end) + self._groups.size, cells)

    def _estimate_natives(self, block: Block, asked: _Asked) -> Cells:
        assert block.histograms is not None
        positions, steps = np.nonzero(holds_histogram(block.cells))
        values, remarks = estimates.estimate(
            block.histograms.of_cells(block.cells), asked.parameters[:, steps]
        )
        for remark, message in _NAN_NOTES.items():
            self._note(message, block.rows[positions[remarks == remark]], asked.where)
        cells = np.full_like(block.cells, ABSENT)
        cells[positions, steps] = values
        return cells

    def _note(self, message: str, rows: Rows, where: Expr | None = None) -> None:
        self.context.notes.about_metrics(message, self._vector.labels, rows, where or self._argument)

    def _note_repairs(self, rows: Rows, repairs: Cells, grid: Grid) -> None:
        names = self._vector.labels.column(METRIC_NAME)
        for code in np.unique(names.codes[rows]).tolist():
            counts, lowest, highest, falls, firsts, lasts = repairs[names.codes[rows] == code].T
            times_ms = grid.times_ms()[[int(firsts.min()), int(lasts.max())]].tolist()
            found = notes.Repairs(int(counts.sum()), lowest.min(), highest.max(), falls.max(), *times_ms)
            self.context.notes.forced_monotonic(names.values[code].as_py(), found, self._argument)

    def _note_malformed(self, whole: Block) -> None:
        if not len(self._malformed):
            return
        rows = self._malformed[holds_float(whole.cells[self._malformed]).any(axis=1)]
        if not len(rows):
            return
        labels = labelsets.take(self._vector.labels, rows, (METRIC_NAME, _BOUND))
        distinct = labelsets.group(labels, labels.names)
        for found in labels.take(distinct.firsts).to_dicts():
            self.context.checkpoint()
            self.context.notes.bad_bucket_label(
                found.get(_BOUND, ""), found.get(METRIC_NAME, ""), self._argument
            )
