"""Every release opens the data directories of all earlier ones."""

import json
import shutil

import pytest

from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS
from promlake.model.tables import PAYLOADS, Table
from promlake.query import connect
from promlake.storage.layout import FORMAT_VERSION
from promlake.storage.maintenance.check import check
from tests.storage.helpers import (
    MIDNIGHT_MS,
    listed,
    open_store,
    read,
    read_glob,
    read_promql,
    read_sql,
    series,
    without_stale,
    write,
)
from tests.storage.make_fixture import FIXTURES, make_fixture
from tests.storage.stored_rollups import public_rollups, summary

STORED = sorted(path.name for path in FIXTURES.glob("format-*") if path.is_dir())


def as_json(value):
    return json.loads(json.dumps(value))


def read_payloads(store, table):
    with store.reader() as reader:
        selection = reader.select([], MIN_TIME_MS, MAX_TIME_MS)
        offsets, ts_ms, payload = selection.read_rows(table, 0, len(selection), MIN_TIME_MS, MAX_TIME_MS)
        rows = as_json(payload.to_pylist())
        return {
            (frozenset(labels.items()), int(ts_ms[at])): rows[at]
            for i, labels in enumerate(selection.labels.to_dicts())
            for at in range(offsets[i], offsets[i + 1])
        }


def read_sql_payloads(sql, table):
    names = PAYLOADS[table].names
    columns = ", ".join("exemplar_labels" if name == "labels" else f'"{name}"' for name in names)
    rows = sql.execute(f"SELECT metric, labels, epoch_ms(ts), {columns} FROM {table}").fetchall()
    found = {
        (series(metric, **labels), ts_ms): {
            name: as_json(list(value.items())) if isinstance(value, dict) else value
            for name, value in zip(names, values, strict=True)
        }
        for metric, labels, ts_ms, *values in rows
    }
    assert len(found) == len(rows)
    return found


def test_the_current_format_has_a_fixture():
    assert f"format-{FORMAT_VERSION}" in STORED, "run `python -m tests.storage.make_fixture`"


@pytest.mark.parametrize("name", [*STORED, "fresh"])
def test_a_fixture_opens_whole(tmp_path, name):
    directory = tmp_path / name
    if name in STORED:
        shutil.copytree(FIXTURES / name, directory)
    else:
        make_fixture(directory)
    written = json.loads(((FIXTURES if name in STORED else tmp_path) / f"{name}.json").read_text())
    expected, sealed = {table: {} for table in Table}, {}
    for stage, table, labels, ts_ms, value in written["rows"]:
        expected[table][frozenset(labels.items()), ts_ms] = value
        if (stage, table) == ("sealed", Table.SAMPLES):
            sealed[frozenset(labels.items()), ts_ms] = value
    samples = expected[Table.SAMPLES]

    def assert_whole():
        report = check(directory)
        assert report.problems == report.quarantined == []
        with connect(directory) as sql:
            assert read_sql(sql) == without_stale(samples)
            metadata = sql.execute("SELECT metric, type, help, unit FROM metadata").fetchall()
            assert {metric: entry for metric, *entry in metadata} == written["metadata"]
            for table in (Table.HISTOGRAMS, Table.EXEMPLARS):
                assert read_sql_payloads(sql, table) == expected[table]
        with open_store(directory) as store:
            assert read(store) == samples
            assert read_promql(store, MIDNIGHT_MS + DAY_MS) == without_stale(samples)
            assert listed(store) == {labels for rows in expected.values() for labels, _ in rows}
            for table in (Table.HISTOGRAMS, Table.EXEMPLARS):
                assert read_payloads(store, table) == expected[table]
            with store.reader() as reader:
                assert as_json(reader.metadata()) == written["metadata"]

    published = read_glob(directory)
    deleted = published.keys() - sealed.keys()
    assert sealed.items() <= published.items() and deleted and len(sealed) < len(samples)
    assert_whole()
    with open_store(directory) as store:
        # The stored fingerprints and the tombstone still hold: a retry changes nothing.
        (refusal,) = write(store, [(*key, -2.0) for key in [*samples, *deleted]]).refusals
        assert (refusal.reason, refusal.points) == ("being_deleted", len(deleted))
        store.flush()
    assert read_glob(directory) == samples and public_rollups(directory) == summary(samples)
    assert_whole()
