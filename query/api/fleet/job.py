"""SQL's `job_report`, with each GPU's utilisation over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from promlake.common.units import HOUR_MS
from promlake.model.fleet import definition
from promlake.model.labels import LabelColumn, LabelTable
from promlake.model.rollups import FIVE_MINUTES_MS
from promlake.query.api.envelope import Envelope
from promlake.query.guard.read import Attempt, Kind, Read, SelectorRange, SeriesCount
from promlake.query.meter import Cost
from promlake.query.sql.source.fleet.job import Job
from promlake.query.sql.source.fleet.naming import GPU, find, keys_of, selector_of
from promlake.query.sql.source.fleet.periods import PERIODS_AN_HOUR, Periods, ratio, windows_of
from promlake.query.sql.source.fleet.report import METRICS, Report
from promlake.query.sql.source.fleet.runs import BYTES_A_RUN, GAUGE_COLUMNS
from promlake.query.sql.source.selecting import Span

_MOST_COLUMNS = 150
_LONGEST_FINE_RANGE_MS = 72 * HOUR_MS


class JobView(Read):
    """It lists the first `limit` of the report's GPUs."""

    def __init__(self, team: str, job: str, span_ms: Span, limit: int) -> None:
        super().__init__(Kind.CONSOLE, f"console/job {team}/{job}", key=(team, job, span_ms, limit))
        self._team, self._job, self._span_ms, self._limit = team, job, span_ms, limit

    def parse(self) -> Sequence[SelectorRange]:
        return [SelectorRange(selector_of(definition.Selection(name)), *self._span_ms) for name in METRICS]

    def count(self, attempt: Attempt) -> SeriesCount:
        """The ranges are the whole fleet's, of which a job reads only its own."""
        return SeriesCount()

    def estimate(self, attempt: Attempt) -> Cost:
        attempt.prepared = job = Job(attempt.reader, self._team, self._job, self._span_ms)
        selection = job.utilisation.selection
        return Cost(len(selection) * len(METRICS), selection.estimate_samples(*self._span_ms) * len(METRICS))

    def answer(self, attempt: Attempt) -> Envelope:
        report = pa.table(Report(attempt.reader, attempt.prepared).columns())
        shown = report[: self._limit]
        names = {name: LabelColumn.from_strings(shown[name].combine_chunks().fill_null("")) for name in GPU}
        data = {
            "gpuCount": len(report),
            "stragglerCount": report["is_straggler"].to_pylist().count(True),
            "report": shown.to_pylist(),
            **self._heat_map(attempt, LabelTable.from_columns(len(shown), names)),
        }
        body = orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
        return Envelope(lambda: [body], attempt.reader.warnings)

    def _heat_map(self, attempt: Attempt, shown: LabelTable) -> dict[str, Any]:
        """A row of percentages for each of the GPUs `shown`, with null for no reading."""
        job: Job = attempt.prepared
        selection, size = job.utilisation.selection, len(shown)
        rows = np.append(find(keys_of(job.gpus, GPU), keys_of(shown, GPU)), -1)[job.utilisation.rows]
        wanted = np.flatnonzero(rows >= 0)
        start_ms, end_ms = self._span_ms
        is_long = end_ms - start_ms > _LONGEST_FINE_RANGE_MS
        is_hourly = is_long or len(selection.expired_hours(start_ms, end_ms, wanted)) > 0
        width_ms = HOUR_MS if is_hourly else FIVE_MINUTES_MS
        step_ms = -((start_ms - end_ms) // (_MOST_COLUMNS * width_ms)) * width_ms
        first = start_ms // step_ms
        counts, totals = np.zeros((2, size, (end_ms - 1) // step_ms - first + 1))
        for window_ms in windows_of(attempt.reader, (start_ms, end_ms - 1), 24):
            if not len(alive := np.intersect1d(wanted, selection.lives.rows_between(*window_ms))):
                continue
            with attempt.meter.holding(len(alive) * 24 * PERIODS_AN_HOUR * BYTES_A_RUN):
                periods = Periods(selection, alive, window_ms, width_ms, GAUGE_COLUMNS)
                count, total = periods.runs.readable()
                columns = np.minimum(periods.starts_ms, end_ms - 1) // step_ms - first
                for sums, values in ((counts, count), (totals, total * job.to_percent[periods.runs.series])):
                    np.add.at(sums.T, columns, periods.sums(rows, size, values).T)
        return {
            "start": first * step_ms / 1000,
            "step": step_ms / 1000,
            "percent": ratio(totals, counts).round(),
        }
