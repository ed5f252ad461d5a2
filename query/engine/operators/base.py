"""What every node of a plan offers.

An operator knows its output's label sets before any sample is read: a superset, all different, of those that
turn out to have values. Asked for some steps, it yields tasks that each compute one block. No row is in two
blocks, and a row in none is empty. The tasks may run on any thread; the generator runs on the query's own, so
that is where an operator waits for its inputs.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import MAX_TIME_MS
from promlake.model.labels import LabelTable
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.context import Context
from promlake.query.engine.grid import Grid
from promlake.query.engine.timing import Window

Task = Callable[[], Block]
SampleTask = Callable[[], SampleBlock]
# A function of the samples in each window of some steps.
OfSamples = Callable[[SampleBlock, Grid], Block]

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


class PlanNode:
    """Its attributes cover its inputs too, and tell how to slice the steps.

    `held_bytes_per_step` is the memory kept beyond single blocks. `max_span_ms` is the longest time that
    storage reads efficiently at once.

    A kept plan runs again, with another context and at other times: see `plan`.
    """

    can_be_kept = True

    def __init__(self, context: Context, *inputs: PlanNode) -> None:
        self.context, self.inputs = context, inputs
        self.held_bytes_per_step: int = 0
        self.max_span_ms: int = MAX_TIME_MS
        self.may_hold_histograms: bool = False
        for node in inputs:
            self.held_bytes_per_step += node.held_bytes_per_step
            self.max_span_ms = min(node.max_span_ms, self.max_span_ms)
            self.may_hold_histograms |= node.may_hold_histograms

    def end_run(self) -> None:
        """Forget whatever a run has left in it."""

    def steps_that_fit(self, context: Context | None = None) -> int:
        return max((context or self.context).held_bytes // max(self.held_bytes_per_step, 1), 1)

    def steps_in_a_slice(self, grid: Grid) -> int:
        return min(self.steps_that_fit(), self.max_span_ms // grid.step_ms + 1, self.context.block_cells)

    def slices(self, grid: Grid) -> Iterator[Grid]:
        return grid.slices(self.steps_in_a_slice(grid))


class Scalar(PlanNode, ABC):
    @abstractmethod
    def values(self, grid: Grid) -> NDArray[np.float64]: ...


class Operator(PlanNode, ABC):
    """An instant vector. `max_rows_per_step` bounds how many series have a value at one step."""

    def __init__(self, context: Context, labels: LabelTable, *inputs: PlanNode) -> None:
        super().__init__(context, *inputs)
        self.labels = labels
        self.max_rows_per_step = labels.size

    @abstractmethod
    def tasks(self, grid: Grid) -> Iterator[Task]: ...

    def blocks(self, grid: Grid) -> Iterator[Block]:
        return self.context.in_order(self.tasks(grid))


class OfVector(Operator):
    """Each value that it gives takes at least one value of `vector` at the same step."""

    def __init__(self, vector: Operator, labels: LabelTable, *other_inputs: PlanNode) -> None:
        super().__init__(vector.context, labels, vector, *other_inputs)
        self._vector = vector
        self.max_rows_per_step = min(vector.max_rows_per_step, labels.size)


class Windows(PlanNode, ABC):
    """What a function of a range vector takes, or an instant selector picks from."""

    def __init__(self, context: Context, labels: LabelTable, window: Window, *inputs: PlanNode) -> None:
        super().__init__(context, *inputs)
        self.labels = labels
        self.window = window

    @abstractmethod
    def evaluated(self, grid: Grid, of_samples: OfSamples) -> Iterator[Task]: ...


class RangeVector(Windows):
    """A range vector: for some steps, the samples in all of their windows."""

    @abstractmethod
    def tasks(self, grid: Grid) -> Iterator[SampleTask]: ...

    def evaluated(self, grid: Grid, of_samples: OfSamples) -> Iterator[Task]:
        return then(self.tasks(grid), lambda samples: of_samples(samples, grid))


def then(
    tasks: Iterable[Callable[[], _Input]], function: Callable[[_Input], _Output]
) -> Iterator[Callable[[], _Output]]:
    """Each task, followed on the same thread by the function."""
    for task in tasks:
        yield functools.partial(_chain, task, function)


def _chain(task: Callable[[], _Input], function: Callable[[_Input], _Output]) -> _Output:
    return function(task())


def ready(result: _Output) -> Callable[[], _Output]:
    return lambda: result


def in_blocks(context: Context, whole: Block) -> Iterator[Task]:
    for first, end in context.row_ranges(0, len(whole.rows), whole.cells.shape[1]):
        yield ready(Block(whole.rows[first:end], whole.cells[first:end], whole.histograms))


def stack_values(scalars: Sequence[Scalar], grid: Grid) -> NDArray[np.float64]:
    """One row for each scalar."""
    if not scalars:
        return np.empty((0, grid.size))
    return np.array([scalar.values(grid) for scalar in scalars], np.float64).reshape(-1, grid.size)
