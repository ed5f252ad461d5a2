"""Reports two different values for one series and timestamp, of which the first stays."""

import numpy as np
from numpy.typing import NDArray

from promlake.common.units import DAY_MS, format_time
from promlake.model.batch import Points, Refusal, WriteBatch
from promlake.model.keys import Keys
from promlake.model.labels import METRIC_NAME, LabelRows
from promlake.model.refusals import RefusalLog, name_and_metric
from promlake.model.rows import Assembled, Repeats, assemble
from promlake.model.tables import STALE_BITS, Table
from promlake.storage.head.head import HeadView
from promlake.storage.index.index_reader import IndexReader
from promlake.storage.metrics import StorageMetrics

_REASON = "collision"


class CollisionReporter:
    def __init__(self, index: IndexReader, metrics: StorageMetrics) -> None:
        self._index = index
        self._metrics = metrics
        self._log = RefusalLog()
        for table in Table:
            metrics.collisions.labels(table)

    def in_write(self, table: Table, batch: WriteBatch, colliding: Points) -> Refusal:
        name, metric = name_and_metric(batch.labels_of(colliding.series[:1].astype(np.int64)))
        message = _message(name, int(colliding.ts_ms[0]))
        self._metrics.collisions.labels(table).inc(len(colliding))
        self._log.note(_REASON, metric, message)
        return Refusal(_REASON, len(colliding), message, metric)

    def in_merge(self, table: Table, keys: Keys, repeats: Repeats) -> None:
        if not repeats.collisions:
            return
        self._metrics.collisions.labels(table).inc(repeats.collisions)
        metric, series_id = keys[repeats.colliding_series]
        if self._log.is_due(_REASON, metric):
            labels = self._labels_of(series_id, repeats.colliding_ts_ms // DAY_MS) or {METRIC_NAME: metric}
            name, _ = name_and_metric(LabelRows.from_dicts([labels]))
            self._log.write(_REASON, _message(name, repeats.colliding_ts_ms))

    def between_tables(self, floats: HeadView, histograms: HeadView, keys: Keys, day: int) -> None:
        """A float and a histogram at one time. `keys` are the series that have histograms on that day."""

        def rows_of(head: HeadView, keys: Keys) -> Assembled:
            piece = head.read(keys.ids, np.arange(len(keys)), day * DAY_MS, (day + 1) * DAY_MS - 1)
            return assemble([piece], len(keys))[0]

        def marks(rows: Assembled) -> NDArray[np.int64]:
            return np.repeat(np.arange(len(keys)), np.diff(rows.offsets)) * DAY_MS + rows.ts_ms % DAY_MS

        keys = keys.take(np.flatnonzero(np.diff(rows_of(floats, keys).offsets)))
        values = rows_of(floats, keys)
        both = np.intersect1d(marks(values)[values.cells != STALE_BITS], marks(rows_of(histograms, keys)))
        if len(both):
            series, time_of_day_ms = divmod(int(both[0]), DAY_MS)
            self.in_merge(Table.SAMPLES, keys, Repeats(0, len(both), series, day * DAY_MS + time_of_day_ms))

    def _labels_of(self, series_id: int, day: int) -> dict[str, str] | None:
        for segment in self._index.of_day(day):
            if len(rows := np.flatnonzero(segment.ids == series_id)):
                return segment.labels(rows).to_dicts()[0]
        return None


def _message(series: str, ts_ms: int) -> str:
    return (
        f"{series} at {format_time(ts_ms)} is a duplicate with a different value, and the first value stays. "
        "Give each target, sender or rule labels of its own, and do not relabel them away"
    )
