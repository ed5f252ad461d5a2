"""Writes the fixture of the current format version: `python -m tests.storage.make_fixture`.

`fixtures/format-N/` is a data directory, and `format-N.json` lists what was written to it and not deleted.
Once a version is released, neither ever changes. After raising `FORMAT_VERSION`, run this and also
`python -m tests.storage.bucket.make_fixture`.
"""

import dataclasses
import json
import math
import random
import sys
from pathlib import Path

import pyarrow as pa

from promlake.common import durable
from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.model.batch import MetricMetadata
from promlake.model.tables import PAYLOADS, Table
from promlake.storage.layout import FORMAT_VERSION
from tests.storage.helpers import MIDNIGHT_MS, STALE, batch_of, bits, open_store, selectors, series

FIXTURES = Path(__file__).parent / "fixtures"
# Each stage's start, in minutes from midnight: both days have sealed, recent and logged rows.
_STARTS = {"sealed": (-50, 10), "recent": (-30, 70), "log": (-10, 30)}
_ODD_VALUES = [math.nan, -0.0, math.inf, 5e-324, STALE]
_DELETED = series("gpu_temp", node="retired")


def _histogram(number):
    return {
        "count": 7.0 + number,
        "sum": 12.5 * number,
        "schema": 3,
        "zero_threshold": 0.001,
        "zero_count": 1.0,
        "positive_indexes": [-2, 5],
        "positive_counts": [2.0, 3.0 + number],
        "negative_indexes": [1],
        "negative_counts": [1.0],
        "custom_values": [],
        "reset_hint": 0,
    }


def _rows(stage, rng):
    """For each table, a list of (series, ts_ms, value or payload)."""
    rows = {table: [] for table in Table}
    for start in _STARTS[stage]:
        times_ms = [MIDNIGHT_MS + start * MINUTE_MS + 15_000 * i for i in range(len(_ODD_VALUES))]
        for ts_ms, odd in zip(times_ms, _ODD_VALUES, strict=True):
            rows[Table.SAMPLES] += [
                (series("gpu_temp", node="n1", UUID="A", uuid="b"), ts_ms, rng.random()),
                (series("odd.名前", **{"k8s.pod": f"pöd'{stage}"}), ts_ms, odd),
                *([] if stage == "log" else [(_DELETED, ts_ms, 1.0)]),
            ]
        latency = series("latency", node="n1")
        rows[Table.HISTOGRAMS].append((latency, times_ms[0], _histogram(rng.randrange(100))))
        exemplar = {"value": rng.random(), "labels": [("trace_id", f"{stage}{start}")]}
        rows[Table.EXEMPLARS].append((latency, times_ms[0], exemplar))
    return rows


def _write(store, rows, metadata):
    for table, listed in rows.items():
        values = [value for _, _, value in listed]
        payload = None if table == Table.SAMPLES else pa.RecordBatch.from_pylist(values, PAYLOADS[table])
        (result,) = store.append([dataclasses.replace(batch_of(listed, table, payload), metadata=metadata)])
        assert not result.refusals


def make_fixture(directory):
    rng, entries, all_metadata = random.Random(1), [], {}
    with open_store(directory) as store:
        for stage, metric in zip(_STARTS, ("gpu_temp", "latency", "odd.名前"), strict=True):
            rows, metadata = _rows(stage, rng), {metric: MetricMetadata("gauge", f"From {stage}.", "")}
            _write(store, rows, metadata)
            all_metadata |= metadata
            entries += [
                [stage, table, dict(sorted(labels)), ts_ms, bits(value) if table == Table.SAMPLES else value]
                for table, listed in rows.items()
                for labels, ts_ms, value in listed
                if labels != _DELETED
            ]
            if stage == "sealed":
                store.flush()
            elif stage == "recent":  # A delete flushes the head, and stays pending.
                span_ms = (MIDNIGHT_MS - HOUR_MS, MIDNIGHT_MS + 2 * HOUR_MS)
                store.delete_series(selectors('{node=~"retire[d]"}'), *span_ms)
        # A repeat of a sealed key, which must lose.
        store.append([batch_of([(frozenset(entries[0][2].items()), entries[0][3], -1.0)])])
    (directory / "lock").unlink()
    for path in sorted(directory.rglob("*"), reverse=True):
        durable.remove_if_empty(path)  # Git would not keep it.
    lines = ",\n".join(json.dumps(entry) for entry in entries)
    text = f'{{"metadata": {json.dumps(all_metadata)},\n"rows": [\n{lines}\n]}}\n'
    directory.with_suffix(".json").write_text(text)


if __name__ == "__main__":
    target = FIXTURES / f"format-{FORMAT_VERSION}"
    if target.exists():
        sys.exit(f"{target} exists. A new format needs a new FORMAT_VERSION.")
    make_fixture(target)
