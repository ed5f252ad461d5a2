"""`info()`. Which labels it adds depends on samples' times, so it runs while the query is planned."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from promlake.common import work
from promlake.common.arrays import offsets_of
from promlake.common.errors import ExecutionError
from promlake.model.labels import (
    METRIC_NAME,
    PAIR_BYTES,
    LabelRows,
    LabelTable,
    format_labels,
    sorted_dictionary,
)
from promlake.model.matchers import Matcher
from promlake.query.engine import labelsets
from promlake.query.engine.blocks import Block, Rows, SampleBlock
from promlake.query.engine.cells import holds_float, holds_histogram
from promlake.query.engine.grid import Grid
from promlake.query.promql.nodes import VectorMatching

from .base import Operator, Task, Windows
from .gather import collect
from .joins import signatures
from .renaming import rename
from .subqueries import Recorded

_IDENTIFYING = ("instance", "job")
# The arrays that pair one point with its info series.
_WORK_BYTES = 96


class _SampleTimes(Operator):
    """The time of each series' latest sample, unless that is a histogram."""

    def __init__(self, source: Windows) -> None:
        super().__init__(source.context, source.labels, source)
        self._source = source

    def tasks(self, grid: Grid) -> Iterator[Task]:
        return self._source.evaluated(grid, self._latest)

    def _latest(self, samples: SampleBlock, grid: Grid) -> Block:
        times = np.where(holds_float(samples.cells), samples.ts_ms / 1000, samples.cells)
        return samples._replace(cells=times).latest(
            self._source.window.ends_ms(grid), self._source.window.length_ms
        )


def add_info(base: Operator, source: Windows, matchers: Sequence[Matcher], grid: Grid) -> Operator:
    """`matchers` selected the info series of `source`."""
    context, sample_times = base.context, _SampleTimes(source)
    is_info = np.ones(base.labels.size, np.bool_)
    names = base.labels.column(METRIC_NAME)
    for matcher in matchers:
        if matcher.name == METRIC_NAME:
            is_info &= matcher.accepts(names.values)[names.codes]
    is_identified = np.logical_or.reduce([base.labels.column(name).codes > 0 for name in _IDENTIFYING])
    base_signatures, info_signatures, _ = signatures(
        base, sample_times, VectorMatching(on=True, labels=_IDENTIFYING)
    )
    base_signatures = np.where(is_identified & ~is_info, base_signatures, -1)

    points, times = collect(base, grid), collect(sample_times, grid)
    metrics = sample_times.labels.column(METRIC_NAME)
    metric_codes = np.unique(metrics.codes[times.rows]).tolist()
    with context.meter.holding(
        (len(points.cells) + len(times.cells)) * (_WORK_BYTES + 8 * len(metric_codes))
    ):
        rows, keys = _point_keys(points, base_signatures, grid)
        info_rows, info_keys = _point_keys(times, info_signatures, grid)
        is_wanted = np.isin(info_signatures, base_signatures)
        if len(wrong := info_rows[is_wanted[info_rows] & holds_histogram(times.cells)]):
            found = _text_of(sample_times.labels, wrong[0])
            raise ExecutionError(f"this should be an info metric, with float samples: {found}")
        owners = []
        for code in metric_codes:
            context.checkpoint()
            own = (is_wanted & (metrics.codes == code))[info_rows]
            owners.append(
                _newest(keys, info_keys[own], times.cells[own], info_rows[own], sample_times.labels)
            )
        radix = sample_times.labels.size + 1
        series = labelsets.group_codes(
            len(rows), [(rows, base.labels.size), *((o + 1, radix) for o in owners)]
        )
        offsets, order = series.members()
        enriched = SampleBlock(
            np.arange(series.size), offsets, points.ts_ms[order], points.cells[order], points.histograms
        )
    context.meter.release(times.size_bytes)

    data_matchers = [matcher for matcher in matchers if matcher.name != METRIC_NAME]
    wanted = {matcher.name for matcher in data_matchers} or set(sample_times.labels.names) - {METRIC_NAME}
    owners = [each[series.firsts] for each in owners]
    labels = _copy_labels(
        labelsets.take(base.labels, rows[series.firsts]), sample_times.labels, owners, wanted
    )
    if not all(matcher.matches_empty for matcher in data_matchers):
        is_kept = np.logical_or.reduce([is_info[rows[series.firsts]], *(each >= 0 for each in owners)])
        enriched = enriched.where(np.repeat(is_kept, enriched.lengths))
    return rename(Recorded(context, labels, enriched), labels)


def _text_of(labels: LabelTable, row: int) -> str:
    return format_labels(labelsets.take(labels, np.array([row])).to_dicts()[0])


def _point_keys(points: SampleBlock, row_signatures: Rows, grid: Grid) -> tuple[Rows, Rows]:
    """Each point's row, and one number for its signature and step."""
    rows = np.repeat(points.rows, points.lengths)
    return rows, row_signatures[rows] * grid.size + (points.ts_ms - grid.start_ms) // grid.step_ms


def _newest(keys: Rows, info_keys: Rows, times: np.ndarray, info_rows: Rows, info: LabelTable) -> Rows:
    """For each key, the info row with the latest sample, or -1."""
    if not len(info_keys):
        return np.full(len(keys), -1)
    order = np.lexsort((-times, info_keys))
    info_keys, times = info_keys[order], times[order]
    is_newest = np.append(True, info_keys[1:] != info_keys[:-1])
    if len(ties := np.flatnonzero(is_newest[:-1] & ~is_newest[1:] & (times[1:] == times[:-1]))):
        old, new = (
            f"{_text_of(info, info_rows[order[i]])} @ {times[i] * 1000:.0f}" for i in (ties[0], ties[0] + 1)
        )
        raise ExecutionError(f"found duplicate series for info metric: existing {old}, new {new}")
    found = np.minimum(np.searchsorted(info_keys, keys), len(info_keys) - 1)
    return np.where(info_keys[found] == keys, info_rows[order[found]], -1)


def _copy_labels(labels: LabelTable, info: LabelTable, owners: list[Rows], wanted: set[str]) -> LabelTable:
    """Add the labels that each set lacks."""
    own = labels.to_rows()
    # An owner of -1 takes the last labels, which are none.
    info = LabelTable.concatenate([info.view(names=wanted), labelsets.NO_LABELS])
    parts = []
    for part in itertools.chain([own], (info.rows(rows % info.size) for rows in owners)):
        work.reserve(4 * part.size_bytes + PAIR_BYTES * len(part.pairs))
        parts.append(part)
    both = LabelRows.side_by_side(parts)
    names, distinct = sorted_dictionary(both.names)
    names, values = names[both.pairs], sorted_dictionary(both.values)[0][both.pairs]
    is_first = (
        np.diff(np.arange(len(both)).repeat(np.diff(both.offsets)) * len(distinct) + names, prepend=-1) > 0
    )
    firsts = np.flatnonzero(is_first)[offsets_of(is_first)[1:] - 1]
    conflicts = (values != values[firsts]) & (both.pairs[firsts] >= len(own.names))
    if conflicts.any():
        raise ExecutionError(f"conflicting label: {distinct[int(names[conflicts].min())].as_py()}")
    return LabelTable.from_rows(both.where(is_first))
