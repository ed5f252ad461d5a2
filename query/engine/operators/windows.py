"""Functions of a range vector."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import ExecutionError
from promlake.model.labels import METRIC_NAME, LabelTable
from promlake.query.engine import notes
from promlake.query.engine.blocks import Block, SampleBlock
from promlake.query.engine.cells import Cells, holds_float, holds_histogram, present
from promlake.query.engine.grid import Grid
from promlake.query.engine.kernels import scans, windows
from promlake.query.promql.nodes import Call, Expr, MatrixSelector

from .base import Operator, Scalar, Task, Windows, stack_values, then
from .edges import evaluate_edges
from .histogram_windows import HistogramWindows

_EXTRAPOLATED = ("rate", "increase", "delta")
_SLIDING = {
    "count_over_time": windows.COUNT,
    "present_over_time": windows.PRESENT,
    "absent_over_time": windows.PRESENT,
    "first_over_time": windows.FIRST,
    "last_over_time": windows.LAST,
    "ts_of_first_over_time": windows.TIME_OF_FIRST,
    "ts_of_last_over_time": windows.TIME_OF_LAST,
    "irate": windows.IRATE,
    "idelta": windows.IDELTA,
    "changes": windows.CHANGES,
    "resets": windows.RESETS,
    "min_over_time": windows.MIN,
    "max_over_time": windows.MAX,
    "ts_of_min_over_time": windows.TIME_OF_MIN,
    "ts_of_max_over_time": windows.TIME_OF_MAX,
}
_SCANNING = {
    "sum_over_time": scans.SUM,
    "avg_over_time": scans.MEAN,
    "stdvar_over_time": scans.VARIANCE,
    "stddev_over_time": scans.DEVIATION,
    "deriv": scans.SLOPE,
    "predict_linear": scans.PREDICTION,
    "double_exponential_smoothing": scans.SMOOTHED,
    "quantile_over_time": scans.QUANTILE,
    "mad_over_time": scans.MEDIAN_DEVIATION,
}
WINDOW_FUNCTIONS = frozenset((*_EXTRAPOLATED, *_SLIDING, *_SCANNING))
# These give one of the samples as it is, under its own name.
PICKING_FUNCTIONS = ("first_over_time", "last_over_time")

_TYPE_BLIND = range(windows.TIME_OF_LAST + 1)
_GIVE_HISTOGRAMS = (*_EXTRAPOLATED, "irate", "idelta", "sum_over_time", "avg_over_time", *PICKING_FUNCTIONS)
# Up to this many windows may each add a sample again. That rounds exactly as Prometheus does; the faster way
# can differ in the last digit.
_MOST_RESCANS = 8
# Room for all of them costs less than finding the longest series.
_FEW_SAMPLES = 16_384
_COUNTER_SUFFIXES = ("_total", "_sum", "_count", "_bucket")


def adds_long_windows(function: str, steps_in_a_window: int) -> bool:
    return function in ("sum_over_time", "avg_over_time") and steps_in_a_window > _MOST_RESCANS


def _names_a_counter(argument: Expr) -> bool:
    return isinstance(argument, MatrixSelector) and argument.selector.name.endswith(_COUNTER_SUFFIXES)


class Windowed(Operator):
    def __init__(self, call: Call, source: Windows, parameters: Sequence[Scalar], grid: Grid) -> None:
        super().__init__(source.context, source.labels, source, *parameters)
        self._name = call.name
        self._first_argument = call.args[0]
        self._source = source
        self._parameters = parameters
        self.may_hold_histograms &= call.name in _GIVE_HISTOGRAMS
        overlap = min(grid.size, source.window.length_ms // grid.step_ms)
        self._adds_long_windows = adds_long_windows(call.name, overlap)
        # For each metric name's code, whether it is to be reported as no counter's.
        self._suspects: NDArray[np.bool_] | None = None
        if call.name in ("rate", "increase") and not _names_a_counter(call.args[0]):
            self._metrics = self.labels.column(METRIC_NAME).detached()
            names = self._metrics.values.to_pylist()
            suspects = [bool(name) and not name.endswith(_COUNTER_SUFFIXES) for name in names]
            self._suspects = np.array(suspects) if any(suspects) else None

    def tasks(self, grid: Grid) -> Iterator[Task]:
        evaluate = functools.partial(self._evaluate, stack_values(self._parameters, grid))
        tasks = self._source.evaluated(grid, evaluate)
        if self._suspects is None:
            return tasks
        return then(tasks, functools.partial(self._note_non_counters, self._suspects.copy()))

    def _evaluate(self, parameters: Cells, samples: SampleBlock, grid: Grid) -> Block:
        if self._source.window.edges:
            return evaluate_edges(self._source, self._name, self._first_argument, samples, grid)
        ends_ms = self._source.window.ends_ms(grid)
        with self.context.meter.holding(samples.size_bytes + 8 * len(samples.rows) * grid.size):
            if self._name == "double_exponential_smoothing":
                self._check_factors(samples, ends_ms, parameters)
            if samples.histograms is not None and not holds_histogram(samples.cells).any():
                samples = samples._replace(histograms=None)
            if samples.histograms is None or _SLIDING.get(self._name) in _TYPE_BLIND:
                cells = self._of_floats(samples, grid, ends_ms, parameters)
                table = samples.histograms if self.may_hold_histograms else None
                block = Block(samples.rows, cells, table)
            else:
                cells = self._of_floats(samples.where(holds_float(samples.cells)), grid, ends_ms, parameters)
                length_ms = self._source.window.length_ms
                mixed = HistogramWindows(
                    self.context, self.labels, self._first_argument, samples, ends_ms, length_ms
                )
                block = mixed.evaluate(self._name, cells)
        return block

    def _of_floats(
        self, samples: SampleBlock, grid: Grid, ends_ms: NDArray[np.int64], parameters: Cells
    ) -> Cells:
        name, length_ms = self._name, self._source.window.length_ms
        out = np.empty((len(samples.rows), grid.size))
        if (longest := len(samples.cells)) > _FEW_SAMPLES:
            longest = samples.lengths.max()
        inputs = (samples.offsets, samples.ts_ms, samples.cells, ends_ms, length_ms)
        if name in _EXTRAPOLATED:
            divisor = length_ms / 1000 if name == "rate" else 1.0
            windows.extrapolate(*inputs, name != "delta", divisor, np.empty(longest, np.int64), out)
        elif name in _SLIDING:
            windows.slide(_SLIDING[name], *inputs, np.empty(longest, np.int64), out)
        elif not (
            self._adds_long_windows
            and windows.add_overlapping(*inputs, name == "avg_over_time", np.empty((longest, 2)), out)
        ):
            times_ms, scratch, done = grid.times_ms(), np.empty(longest), 0
            while done < out.size:
                self.context.checkpoint()
                done = scans.scan(_SCANNING[name], *inputs, times_ms, parameters, scratch, out, done)
            if name == "quantile_over_time":
                used = present(out).any(axis=0)
                self.context.notes.check_quantiles(parameters[0, used], self._first_argument)
        return out

    def _check_factors(self, samples: SampleBlock, ends_ms: NDArray[np.int64], parameters: Cells) -> None:
        used = present(samples.latest(ends_ms, self._source.window.length_ms).cells).any(axis=0)
        for factors, (name, symbol) in zip(parameters, (("smoothing", "sf"), ("trend", "tf")), strict=True):
            if len(wrong := factors[used & ((factors <= 0) | (factors >= 1))]):
                raise ExecutionError(f"invalid {name} factor. Expected: 0 < {symbol} < 1, got: {wrong[0]:f}")

    def _note_non_counters(self, suspects: NDArray[np.bool_], block: Block) -> Block:
        codes = self._metrics.codes[block.rows]
        if (open_cases := suspects[codes]).any():
            open_cases &= holds_float(block.cells).any(axis=1)
            names = LabelTable.from_columns(self.labels.size, {METRIC_NAME: self._metrics})
            self.context.notes.about_metrics(
                notes.MAYBE_NOT_A_COUNTER, names, block.rows[open_cases], self._first_argument
            )
            suspects[codes[open_cases]] = False
        return block
