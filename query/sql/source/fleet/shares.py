"""How much of its GPU each run stands for, where several series tell of one GPU at once.

They may be its MIG slices, pods that take turns on it, or the same share as two scrapers see it.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import expand_ranges
from promlake.common.units import HOUR_MS
from promlake.model.labels import LabelTable
from promlake.model.rollups import Rollups, summarise
from promlake.model.tables import Table
from promlake.query.engine.labelsets import group, group_keys
from promlake.query.sql.source.selecting import Span
from promlake.storage.read.selection import Selection, as_samples

from .runs import GPU_SHIFT, LONGEST_INTERVAL_MS, Runs, runs_of_rollups

# More than the scrapes that an hour's runs can cover.
_SCRAPES = 2 * (HOUR_MS + LONGEST_INTERVAL_MS)
_BYTES_A_SAMPLE = 48


class Parts(NamedTuple):
    """For each run. One of a free share `is_disputed` if a pod held that share meanwhile.

    During one that `is_uneven`, its part of the GPU changed, so `of_gpu` is only a mean.
    """

    of_gpu: NDArray[np.float64]
    is_disputed: NDArray[np.bool_]
    is_uneven: NDArray[np.bool_]


class Shares:
    """Of series as `gpus_of` names them, with the number of each one's GPU."""

    def __init__(self, names: LabelTable, gpus: NDArray[np.int64]) -> None:
        self._gpus = gpus
        self._slices = names.column("slice").codes
        self._is_held = names.column("pod").codes > 0
        self._shares = group(names, ("slice", "team", "pod")).ids

    def parts(self, runs: Runs, intervals_ms: NDArray[np.int64]) -> Parts:
        parts = Parts(np.ones(len(runs.series)), *np.zeros((2, len(runs.series)), bool))
        gpu_hours = self._gpus[runs.series] * 24 + runs.hours
        gpu_hours -= gpu_hours.min()
        if len(crowded := np.flatnonzero(np.bincount(gpu_hours)[gpu_hours] > 1)):
            extents = (runs.first_ms[crowded], runs.last_ms[crowded], np.maximum(intervals_ms[crowded], 1))
            firsts, ends, scrape_ms = _scrapes_covered(gpu_hours[crowded], *extents)
            owned, undisputed, has_changes = self._divide(runs.series[crowded], firsts, ends)
            is_disputed = undisputed < ends - firsts
            # Without stale markers a free GPU's run goes on across a pod's, though it has no samples there.
            sampled = runs.columns["count"][crowded] * extents[2] / scrape_ms
            parts.of_gpu[crowded] = owned / np.where(is_disputed, np.maximum(undisputed, sampled), undisputed)
            parts.is_disputed[crowded] = is_disputed
            parts.is_uneven[crowded] = has_changes | (is_disputed & (undisputed > 0))
        return parts

    def cut_evenly(
        self, selection: Selection, runs: Runs, parts: Parts, intervals_ms: NDArray[np.int64]
    ) -> Runs:
        """In an hour with uneven runs, a GPU's are made anew from the samples, unless those have expired."""
        gpus, is_kept, pieces = self._gpus[runs.series], np.ones(len(runs.series), bool), []
        for hour in np.unique(runs.hours[parts.is_uneven]):
            work.checkpoint()
            is_cut = (runs.hours == hour) & np.isin(gpus, gpus[parts.is_uneven & (runs.hours == hour)])
            rows = np.unique(runs.series[is_cut])
            first_ms, last_ms = runs.first_ms[is_cut], runs.last_ms[is_cut]
            span_ms, margin_ms = (int(first_ms.min()), int(last_ms.max())), intervals_ms[is_cut] // 2 + 1
            if not len(selection.expired_hours(*span_ms, rows)):
                edges = np.array([first_ms - margin_ms, last_ms + margin_ms]) + (gpus[is_cut] << GPU_SHIFT)
                with work.holding(int(runs.columns["count"][is_cut].sum()) * _BYTES_A_SAMPLE):
                    pieces.append(self._summarise(selection, rows, span_ms, np.unique(edges)).columns)
                is_kept &= ~is_cut
        columns = {
            name: np.concatenate([column[is_kept], *(piece[name] for piece in pieces)])
            for name, column in runs.columns.items()
        }
        order = np.lexsort((columns["ts"], columns["series"]))
        return Runs.of({name: column[order] for name, column in columns.items()})

    def _summarise(
        self, selection: Selection, rows: NDArray[np.int64], span_ms: Span, cuts: NDArray[np.int64]
    ) -> Runs:
        """Each GPU has its own cuts, which are told apart by GPU_SHIFT."""
        samples = as_samples(selection.assembled_of(Table.SAMPLES, rows, *span_ms))
        shifts = self._gpus[rows] << GPU_SHIFT
        shifted_ms = samples.ts_ms + shifts.repeat(np.diff(samples.offsets))
        offsets, ts_ms, columns = summarise(samples._replace(ts_ms=shifted_ms), cuts)
        return runs_of_rollups(Rollups(offsets, ts_ms - shifts.repeat(np.diff(offsets)), columns), rows)

    def _divide(
        self, series: NDArray[np.int64], firsts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]:
        """Each run's part of its scrapes, how many it has any part of, and whether the shares change."""
        # Within a stretch, from one edge to the next, no run begins or ends.
        edges = np.sort(np.concatenate([firsts, ends]))
        edges = edges[np.append(True, np.diff(edges) > 0)]
        starts = edges.searchsorted(firsts)
        counts = edges.searchsorted(ends) - starts
        runs, stretches = np.arange(len(series)).repeat(counts), expand_ranges(starts, counts)

        is_held = self._is_held[series[runs]]
        slices = group_keys(stretches << 31 | self._slices[series[runs]]).ids
        is_kept = is_held | (np.bincount(slices, is_held)[slices] == 0)
        runs, stretches = runs[is_kept], stretches[is_kept]

        shares = group_keys(stretches << 31 | self._shares[series[runs]])
        share_counts, scrapes = np.bincount(stretches[shares.firsts])[stretches], np.diff(edges)[stretches]
        of_runs = partial(np.bincount, minlength=len(series))
        owned = of_runs(runs, scrapes / (share_counts * shares.sizes()[shares.ids]))
        changes = runs[1:][(np.diff(runs) == 0) & (np.diff(share_counts) != 0)]
        return owned, of_runs(runs, scrapes), of_runs(changes) > 0


def _scrapes_covered(
    gpu_hours: NDArray[np.int64],
    first_ms: NDArray[np.int64],
    last_ms: NDArray[np.int64],
    intervals_ms: NDArray[np.int64],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each run's first scrape, its end, and their length. In whole scrapes, jitter makes no overlap."""

    def least(values: NDArray[np.int64]) -> NDArray[np.int64]:
        of_groups = np.full(gpu_hours.max() + 1, values.max())
        np.minimum.at(of_groups, gpu_hours, values)
        return of_groups[gpu_hours]

    origin_ms, scrape_ms = least(first_ms), least(intervals_ms)
    firsts, ends = (
        gpu_hours * _SCRAPES + (time_ms - origin_ms + scrape_ms // 2) // scrape_ms
        for time_ms in (first_ms, last_ms + intervals_ms)
    )
    return firsts, ends, scrape_ms
