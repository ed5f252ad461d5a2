"""Label columns, and how the columns of rows are encoded and read back."""

import random

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.common.units import HOUR_MS
from promlake.model.labels import LabelColumn, LabelTable
from promlake.model.tables import STALE_BITS
from promlake.storage.parquet.columns import value_cells, value_column
from tests.storage.helpers import MIDNIGHT_MS, keyed, open_store, read, read_glob, series, write

texts = st.lists(st.text("ab\0é日", max_size=3), max_size=12)


def column_of(used, unused):
    table = LabelTable.from_dicts([{"a": text} for text in (*used, *unused)])
    return table.column("a").take(slice(len(used)))


@settings(deadline=None)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6))
def test_joined_columns_keep_their_strings_under_one_sorted_dictionary(parts):
    joined = LabelColumn.concatenate([column_of(*part) for part in parts])
    strings = [text for used, _ in parts for text in used]
    for column in (joined, joined.compact(), joined.detached()):
        assert column.to_strings().to_pylist() == strings
        assert column.values.to_pylist() == sorted({"", *column.values.to_pylist()})
    assert joined.compact().values.to_pylist() == sorted({"", *strings})


@given(st.lists(st.sampled_from([0, 1, STALE_BITS]), max_size=40), st.integers(0, 20))
def test_stale_markers_come_back_from_nulls(cells, skipped):
    cells = np.array(cells, np.int64)
    column = value_column(cells).take(np.arange(len(cells)))[skipped:]
    assert value_cells(column).tolist() == cells[skipped:].tolist()


@pytest.mark.parametrize(
    ("jitter_ms", "targets", "encoding"),
    [(1000, 4, "PLAIN"), (1000, 40, "DELTA_BINARY_PACKED"), (1, 4, "DELTA_BINARY_PACKED")],
)
def test_times_are_plain_only_where_series_share_their_jitter(tmp_path, jitter_ms, targets, encoding):
    rng = random.Random(0)
    times_ms = [
        [MIDNIGHT_MS + target + scrape * 15_000 + rng.randrange(jitter_ms) for scrape in range(200)]
        for target in range(targets)
    ]
    samples = [(series("m", n=n), ts_ms, 1.0) for n in range(40) for ts_ms in times_ms[n % targets]]
    with open_store(tmp_path) as store:
        write(store, samples)
        store.flush()
        assert read(store) == read_glob(tmp_path) == keyed(samples)
    (path,) = tmp_path.glob("samples/*/*/*.parquet")
    assert encoding in pq.read_metadata(path).row_group(0).column(2).encodings


def test_a_repeated_selection_follows_the_range_and_new_series(tmp_path):
    later_ms = MIDNIGHT_MS + HOUR_MS
    samples = []
    with open_store(tmp_path) as store:
        for pod in "abc":
            samples += [(series("m", pod=pod), MIDNIGHT_MS, 1.0), (series("m", pod=pod, n=1), later_ms, 2.0)]
            write(store, samples[-2:])
            store.flush_head()
            for time_ms in (MIDNIGHT_MS, later_ms) * 2:
                assert read(store, "m", time_ms, time_ms) == keyed(s for s in samples if s[1] == time_ms)
