"""Plain-Python ways to see a directory's rollups, and to tell what they should be."""

import itertools
import math
import struct

import pyarrow as pa
import pyarrow.parquet as pq

from promlake.common.units import HOUR_MS
from promlake.model.tables import STALE_BITS
from promlake.storage.catalog.damage import DamageLog
from promlake.storage.catalog.manifest import path_of
from promlake.storage.catalog.reconcile import peek_manifest
from promlake.storage.catalog.rollup_listing import hours_in
from promlake.storage.layout import Layout
from tests.storage.helpers import series


def summary(samples, width_ms=HOUR_MS):
    """Of samples as `keyed` gives them: the count, sum and last value of each row, by series and time."""
    rows = {}
    for labels, own in itertools.groupby(sorted(samples, key=lambda k: (sorted(k[0]), k[1])), lambda k: k[0]):
        before, values = None, []
        for _, ts_ms in own:
            is_stale = samples[labels, ts_ms] == STALE_BITS
            bucket = (ts_ms // HOUR_MS, (ts_ms - 1) // width_ms, is_stale and (ts_ms,))
            if before and before[0] == bucket:
                del rows[labels, before[1]]
            else:
                values = []
            values += [] if is_stale else struct.unpack("<d", struct.pack("<q", samples[labels, ts_ms]))
            total = math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
            rows[labels, ts_ms] = _row(len(values), total, values[-1] if values else None)
            before = bucket, ts_ms
    return rows


def _row(count, total, last):
    return count, f"{total + 0.0:.12g}", repr(last)


def _rows_in(paths, directory, day):
    labels = {}
    for path in Layout(directory).series(day).glob("*.parquet"):
        for row in pq.ParquetFile(path).read(use_threads=False).to_pylist():
            labels[row["series_id"]] = series(row["metric"], **dict(row["labels"]))
    for path in paths:
        table = pq.ParquetFile(path).read(use_threads=False)
        columns = [table[name].to_pylist() for name in ("series_id", "count", "sum", "last_value")]
        for ts_ms, series_id, *row in zip(table["ts"].cast(pa.int64()).to_pylist(), *columns, strict=True):
            yield (labels.get(series_id), ts_ms), _row(*row)


def _manifests(directory):
    layout = Layout(directory)
    return [peek_manifest(layout, day, DamageLog(layout)) for day in sorted(layout.stored_days())]


def valid_rollups(directory, width_ms=HOUR_MS, metric=None):
    """The hours that a reader would take from rollups, and their rows as `summary` gives them."""
    valid_hours, found = set(), {}
    for manifest in _manifests(directory):
        for run, mask in manifest.valid_rollups(width_ms, metric):
            valid_hours |= (hours := {manifest.day * 24 + hour for hour in hours_in(mask)})
            paths = [path_of(Layout(directory), file) for file in run.files]
            found.update(
                row for row in _rows_in(paths, directory, manifest.day) if row[0][1] // HOUR_MS in hours
            )
    return valid_hours, found


def public_rollups(directory):
    """All that a glob finds, which must be each row once."""
    layout = Layout(directory)
    days = layout.days_in("rollups")
    rows = [
        r for day in days for r in _rows_in(layout.rollups(day, HOUR_MS).glob("*.parquet"), directory, day)
    ]
    known = [key for key, _ in rows if key[0] is not None]
    assert len(set(known)) == len(known)
    return dict(rows)


def expired_hours(directory):
    return {m.day * 24 + hour for m in _manifests(directory) for hour in hours_in(m.rollups.expired_hours)}


def assert_valid_rollups_agree(directory, samples, width_ms=HOUR_MS, metric=None, unless_hours=()):
    """Return the hours compared."""
    hours, rows = valid_rollups(directory, width_ms, metric)
    hours -= set(unless_hours)
    own = {
        (labels, ts_ms): value
        for (labels, ts_ms), value in samples.items()
        if ts_ms // HOUR_MS in hours and metric in (None, dict(labels)["__name__"])
    }
    assert {key: row for key, row in rows.items() if key[1] // HOUR_MS in hours} == summary(own, width_ms)
    return hours
