"""`job_report`: one pass over a job's utilisation finds its stragglers, and a second gathers the evidence.

Both go a few hours at a time, so memory does not grow with the range.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import arrow_of, consecutive_ranges
from promlake.common.units import HOUR_MS, SECOND_MS
from promlake.model.fleet import definition
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.model.tables import TIMESTAMP
from promlake.query.sql.scan_request import ScanRequest
from promlake.query.sql.source.blocks import block_of, text_column
from promlake.query.sql.source.holdings import Holdings
from promlake.query.sql.source.selecting import Span
from promlake.query.sql.source.steps import Counters, Ends
from promlake.storage.read.reader import Reader

from .job import NODE_NAMES, Job, JobSeries
from .lags import Lags
from .naming import GPU, gpus_of
from .periods import PERIODS_AN_HOUR, Matrix, Periods, medians_of_peers, ratio, windows_of
from .runs import BYTES_A_RUN, COUNTER_COLUMNS, GAUGE_COLUMNS, hour_numbers
from .shares import Shares

Columns = dict[str, NDArray[Any]]

_GAUGES = {"clock_mhz": "DCGM_FI_DEV_SM_CLOCK", "celsius": "DCGM_FI_DEV_GPU_TEMP"}
_XIDS = "DCGM_FI_DEV_XID_ERRORS"
METRICS = [
    *(source.series.metric for source in definition.UTILISATION),
    *(definition.OWNERS.metric, NODE_NAMES.metric, *_GAUGES.values(), _XIDS),
    *(*definition.NVLINK_ERRORS, *definition.INFINIBAND_ERRORS),
]

_XID_COLUMNS = ("min", "max", "first_value", "last_value")
_LARGEST_XID = 2**16
# Healthy GPUs' clocks differ by less.
_SLOW_CLOCK_RATIO = 0.9
_IDLE_PERCENT = 1
_MOST_RUNS = 2**17


class JobReport:
    def __init__(self, reader: Reader, request: ScanRequest, holdings: Holdings) -> None:
        self._reader, self._request = reader, request

    def blocks(self) -> Iterator[pa.RecordBatch]:
        (team, name), (start_ms, end_ms) = self._request.job, self._request.span_ms
        columns = Report(self._reader, Job(self._reader, team, name, (start_ms, end_ms))).columns()
        yield block_of(np.array([0, len(columns["rank"])]), {}, columns)


class Report:
    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader, self._job = reader, job
        self._size, self._clusters = len(job.gpus), job.gpus.column("cluster").codes
        self._lags = Lags(self._size)

    def columns(self) -> dict[str, pa.Array]:
        job, lags = self._job, self._lags
        self._find_lags()
        numbers = {"lag_seconds": lags.seconds, "lost_seconds": lags.lost_seconds, **self._evidence()}
        xids = self._xids()
        columns = {
            **{name: text_column(job.gpus.column(name)).dictionary_decode() for name in (*GPU, "pod")},
            **{name: pa.array(values, mask=np.isnan(values)) for name, values in numbers.items()},
            "is_straggler": pa.array(lags.is_straggler),
            "onset": pa.array(lags.onset_ms, TIMESTAMP, ~lags.is_straggler),
            "until": pa.array(lags.until_ms, TIMESTAMP, ~lags.is_straggler),
            "xids": pa.array(xids, pa.list_(pa.int32())),
            "cause": pa.array(_causes(numbers, xids), pa.string(), ~lags.is_straggler),
        }
        has_errors = (numbers["nvlink_errors"] > 0) | np.array(list(map(bool, xids)))
        places = [job.gpus.column(name).codes for name in reversed(GPU)]
        urgency = np.where(lags.is_straggler, 2, has_errors)
        order = np.lexsort(np.array([*places, -lags.lost_seconds, -urgency]))
        columns = {name: column.take(arrow_of(order)) for name, column in columns.items()}
        columns["rank"] = arrow_of(np.arange(1, self._size + 1))
        return columns

    def _periods(self, series: JobSeries, names: Sequence[str], is_fine: bool = False) -> Iterator[Periods]:
        """Unless `is_fine`, they are hours wherever no straggler's spell begins or ends."""
        rows, lags = series.wanted(), self._lags
        if not len(rows):
            return
        edges_ms = np.concatenate([lags.onset_ms[lags.is_straggler], lags.until_ms[lags.is_straggler]])
        runs_an_hour = max(len(rows), self._size) * PERIODS_AN_HOUR
        for window_ms in windows_of(self._reader, self._job.span_ms, _MOST_RUNS // runs_an_hour):
            alive = np.intersect1d(rows, series.selection.lives.rows_between(*window_ms), assume_unique=True)
            if not len(alive):
                continue
            hours = hour_numbers(window_ms)
            for span_ms, width_ms in _spans_of(window_ms, hours if is_fine else edges_ms // HOUR_MS):
                work.checkpoint()
                with work.holding(max(len(alive), self._size) * PERIODS_AN_HOUR * len(hours) * BYTES_A_RUN):
                    periods = Periods(series.selection, alive, span_ms, width_ms, names)
                    if len(periods.runs.series):
                        yield periods

    def _find_lags(self) -> None:
        job, interval_ms = self._job, 0
        series = job.utilisation._replace(rows=np.where(job.can_lag, job.utilisation.rows, -1))
        for periods in self._periods(series, GAUGE_COLUMNS, is_fine=True):
            count, total = periods.runs.readable()
            intervals_ms = periods.runs.intervals_ms(interval_ms)
            interval_ms = int(intervals_ms[0])
            counts, totals, seconds = (
                periods.sums(series.rows, self._size, values)
                for values in (count, total, count * intervals_ms / SECOND_MS)
            )
            percent = ratio(totals, counts)
            self._lags.follow(periods, percent, medians_of_peers(percent, self._clusters), seconds)

    def _is_evidence(self, periods: Periods) -> NDArray[np.bool_]:
        """For a straggler its worst spell is, and for any other GPU the whole range."""
        lags = self._lags
        in_spell = (lags.onset_ms[:, None] < periods.ends_ms) & (periods.starts_ms < lags.until_ms[:, None])
        return in_spell | ~lags.is_straggler[:, None]

    def _evidence(self) -> Columns:
        job = self._job
        columns = self._means("utilisation", job.utilisation, job.to_percent)
        for name, metric in _GAUGES.items():
            series = job.of_gpus(metric)
            columns |= self._means(name, series, np.ones(len(series.rows)))
        nvlink = np.array([self._nvlink_errors(job.of_gpus(metric)) for metric in definition.NVLINK_ERRORS])
        columns["nvlink_errors"] = np.where(np.isnan(nvlink).all(axis=0), np.nan, np.nansum(nvlink, axis=0))
        columns["infiniband_errors"] = self._rises(job.of_nodes(definition.INFINIBAND_ERRORS), job.nodes.ids)
        return columns

    def _means(self, name: str, series: JobSeries, factors: NDArray[Any]) -> Columns:
        """Each GPU's, and that of its job's median at the same times."""
        counts, own, peers = np.zeros((3, self._size))
        for periods in self._periods(series, GAUGE_COLUMNS):
            count, total = periods.runs.readable()
            count, total = (
                periods.sums(series.rows, self._size, values)
                for values in (count, total * factors[periods.runs.series])
            )
            usual = medians_of_peers(ratio(total, count), self._clusters)
            is_evidence = self._is_evidence(periods)
            counts += count.sum(axis=1, where=is_evidence)
            own += total.sum(axis=1, where=is_evidence)
            peers += np.nansum(usual * count * is_evidence, axis=1)
        return {name: ratio(own, counts), f"peer_{name}": ratio(peers, counts)}

    def _nvlink_errors(self, series: JobSeries) -> Matrix:
        # Each slice repeats its card's counter.
        shares = Shares(gpus_of(series.selection.labels), series.rows)
        return self._rises(series, np.arange(self._size), shares)

    def _rises(self, series: JobSeries, of_gpus: NDArray[np.int64], shares: Shares | None = None) -> Matrix:
        """`of_gpus` has each GPU's number among `series.rows`. NaN for a GPU without such a counter."""
        counters, totals = Counters(), np.zeros(self._size)
        numbers = counters.numbers_of(series.selection)
        for periods in self._periods(series, COUNTER_COLUMNS):
            runs = periods.runs
            first = Ends(runs.first_ms, runs.columns["first_value"])
            last = Ends(runs.last_ms, runs.columns["last_value"])
            steps = counters.follow(numbers[runs.series], np.arange(len(runs.series) + 1), first, last)
            rises = np.nan_to_num(runs.rises() + steps.rise, posinf=0, neginf=0)
            if shares is not None:
                rises *= shares.parts(runs, runs.intervals_ms()).of_gpu
            matrix = periods.sums(series.rows, self._size, rises)[of_gpus]
            totals += matrix.sum(axis=1, where=self._is_evidence(periods))
        return np.where(np.isin(of_gpus, series.rows), totals, np.nan)

    def _xids(self) -> list[list[int]]:
        """The codes that each GPU showed. One is shown until the next, so it may be older."""
        series, found = self._job.of_gpus(_XIDS), np.empty(0, np.int64)
        for periods in self._periods(series, _XID_COLUMNS):
            gpus = series.rows[periods.runs.series]
            is_evidence = self._is_evidence(periods)[gpus, periods.of_runs]
            for codes in (periods.runs.columns[name] for name in _XID_COLUMNS):
                is_code = is_evidence & (codes >= 1) & (codes < _LARGEST_XID)
                found = np.union1d(found, gpus[is_code] * _LARGEST_XID + codes[is_code].astype(np.int64))
        xids: list[list[int]] = [[] for _ in range(self._size)]
        for key in found.tolist():
            xids[key // _LARGEST_XID].append(key % _LARGEST_XID)
        return xids


def _spans_of(window_ms: Span, fine_hours: NDArray[np.int64]) -> list[tuple[Span, int]]:
    """The window's parts in order, each with the width of its periods."""
    hours = hour_numbers(window_ms)
    is_fine = np.isin(hours, fine_hours)
    return sorted(
        ((max(first * HOUR_MS, window_ms[0]), min(end * HOUR_MS - 1, window_ms[1])), width_ms)
        for width_ms, some in ((FIVE_MINUTES_MS, hours[is_fine]), (HOUR_MS, hours[~is_fine]))
        for first, end in consecutive_ranges(some)
    )


def _causes(evidence: Columns, xids: Sequence[Sequence[int]]) -> NDArray[np.str_]:
    """The first that fits. A GPU without work slows its own clock."""
    is_slow = evidence["clock_mhz"] < _SLOW_CLOCK_RATIO * evidence["peer_clock_mhz"]
    signs = {
        "fatal XID": np.array([any(code in definition.FATAL_XIDS for code in codes) for codes in xids]),
        "overheating": is_slow & (evidence["celsius"] >= definition.HOT_CELSIUS),
        "NVLink errors": evidence["nvlink_errors"] > 0,
        "no work": evidence["utilisation"] < _IDLE_PERCENT,
        "slow clock": is_slow,
        "InfiniBand errors": evidence["infiniband_errors"] > 0,
    }
    return np.select(list(signs.values()), list(signs), "unknown")
