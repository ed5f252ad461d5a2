"""`count_values`. Its output labels are its input's values, so it runs while the query is planned."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import offsets_of
from promlake.common.errors import ExecutionError
from promlake.model.labels import METRIC_NAME, LabelColumn
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows, SampleBlock
from promlake.query.engine.cells import histogram_cells, histogram_numbers, holds_histogram, present
from promlake.query.engine.context import Context
from promlake.query.engine.encoding.digits import plain_strings
from promlake.query.engine.grid import Grid
from promlake.query.engine.histograms.text import describe
from promlake.query.engine.labelsets import Groups, group_keys
from promlake.query.promql.literals import quote
from promlake.query.promql.nodes import Aggregate

from .aggregations import Folded, grouping_names
from .base import Operator
from .gather import Holding
from .relabelling import is_label_name
from .subqueries import Recorded

# A tally's four numbers, with the temporaries that merge, sort and name it.
_TALLY_BYTES = 160
_VALUES_PER_CALL = 1 << 16
_GROUP, _VALUE, _STEP, _COUNT = range(4)


def count_values(node: Aggregate, label: str, vector: Operator, grid: Grid) -> Operator:
    if not is_label_name(label):
        raise ExecutionError(f"invalid label name {quote(label)}")
    if node.without and label in (METRIC_NAME, *node.grouping):
        return Folded(replace(node, op="count"), vector)
    context = vector.context
    names = [name for name in grouping_names(node, vector) if name != label]
    groups = labelsets.group(vector.labels, names)
    # A histogram's value is the number of its text here.
    texts: dict[str, int] = {}
    with Holding(context) as holding:
        tallies = [np.empty((4, 0), np.int64)]
        for part in vector.slices(grid):
            context.checkpoint()
            first_step, first_tally = (part.start_ms - grid.start_ms) // grid.step_ms, len(tallies)
            for block in vector.blocks(part):
                tallies.append(_tally(block, groups.ids, first_step, texts, holding))
                holding.reserve(tallies[-1].shape[1] * _TALLY_BYTES)
                # Merging once the newcomers outweigh the rest keeps memory near the answer's size.
                sizes = [tally.shape[1] for tally in tallies[first_tally:]]
                if sum(sizes[1:]) > sizes[0]:
                    tallies[first_tally:] = [_merge(np.hstack(tallies[first_tally:]))[0]]
                    holding.release((sum(sizes) - tallies[-1].shape[1]) * _TALLY_BYTES)
        tally, series = _merge(np.hstack(tallies))
        context.checkpoint()
        order = np.argsort(series.ids * grid.size + tally[_STEP])
        ts_ms = grid.start_ms + tally[_STEP, order] * grid.step_ms
        points = SampleBlock(
            np.arange(series.size), offsets_of(series.sizes()), ts_ms, tally[_COUNT, order].astype(np.float64)
        )
        labels = labelsets.take(vector.labels, groups.firsts[tally[_GROUP, series.firsts]], names)
        column = _value_column(context, tally[_VALUE, series.firsts], list(texts))
    context.meter.reserve(points.size_bytes)
    return Recorded(context, labels.with_columns({label: column}), points)


def _tally(
    block: Block, groups: Rows, first_step: int, texts: dict[str, int], holding: Holding
) -> NDArray[np.int64]:
    positions, steps = np.nonzero(present(block.cells))
    cells = block.cells[positions, steps]
    values = np.where(np.isnan(cells), np.nan, cells)
    if block.histograms is not None:
        numbers = []
        for text in describe(block.histograms.of_cells(cells)):
            work.checkpoint()
            holding.reserve(0 if text in texts else 3 * len(text))
            numbers.append(texts.setdefault(text, len(texts)))
        values[holds_histogram(cells)] = histogram_cells(np.array(numbers, np.int64))
    columns = [groups[block.rows[positions]], values.view(np.int64), steps + first_step, np.ones_like(steps)]
    return _merge(np.array(columns))[0]


def _merge(tally: NDArray[np.int64]) -> tuple[NDArray[np.int64], Groups]:
    """Add up the counts of equal entries. Also returns the merged entries' series."""
    values = group_keys(tally[_VALUE])
    series = group_keys(tally[_GROUP] * values.size + values.ids)
    entries = group_keys(tally[_STEP] * series.size + series.ids)
    merged = np.take(tally, entries.firsts, axis=1)
    merged[_COUNT] = np.bincount(entries.ids, tally[_COUNT], entries.size)
    return merged, group_keys(series.ids[entries.firsts], series.size)


def _value_column(context: Context, bits: NDArray[np.int64], texts: list[str]) -> LabelColumn:
    distinct = group_keys(bits)
    cells = bits[distinct.firsts].view(np.float64)
    is_histogram = holds_histogram(cells)
    # Pieces are sorted one by one and then merged, so that no single call is long.
    floats, pieces = cells[~is_histogram], [LabelColumn.from_strings(pa.array(texts, pa.string()))]
    for first in range(0, len(floats), _VALUES_PER_CALL):
        context.checkpoint()
        strings = plain_strings(floats[first : first + _VALUES_PER_CALL])
        context.meter.reserve(2 * strings.nbytes)
        pieces.append(LabelColumn.from_strings(strings))
    context.checkpoint()
    places = np.where(is_histogram, histogram_numbers(cells), len(texts) + np.cumsum(~is_histogram) - 1)
    return LabelColumn.concatenate(pieces).take(places[distinct.ids])
