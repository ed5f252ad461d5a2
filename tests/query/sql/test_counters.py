"""`increase` and `rate` answer for one series, and refuse any mixture."""

import duckdb
import pytest

from promlake.common.units import DAY_MS
from promlake.query import connect
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import batch_of, series


def counter(metric, k, start_ms, first):
    return [(series(metric, k=k), start_ms + 15_000 * i, first + 15.0 * i) for i in range(21)]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    directory = tmp_path_factory.mktemp("counters")
    writes = [
        counter("apart", "a", 0, 0) + counter("apart", "b", 7000, 1e6),
        # Together these two look like one series that never falls.
        counter("alike", "a", 0, 0) + counter("alike", "b", 7000, 7),
        counter("days", "a", 0, 0) + counter("days", "b", 3 * DAY_MS, 1e6),
        counter("returning", "a", 0, 0),
        counter("returning", "a", 9 * DAY_MS, 400),
    ]
    for points in writes:
        with Store(directory, StoreSettings(retention="0"), background=False) as store:
            store.append([batch_of(points)])
            store.flush()
    with connect(directory) as connection:
        yield connection


@pytest.mark.parametrize("metric", ["apart", "alike", "days"])
@pytest.mark.parametrize("call", ["increase(value, ts)", "rate(value, ts)", "increase(value, ts, k)"])
def test_several_series_are_an_error(db, metric, call):
    with pytest.raises(duckdb.Error, match="one series in each group"):
        db.execute(f"SELECT {call} FROM metric_table('{metric}')").fetchall()


@pytest.mark.parametrize("metric", ["apart", "alike", "days"])
def test_each_series_has_its_own_answer(db, metric):
    query = f"""SELECT increase(value, ts), rate(value, ts), rate(value, ts, k)
        FROM metric_table('{metric}') GROUP BY k"""
    assert db.execute(query).fetchall() == [(300, 1, 1)] * 2
    assert db.execute(f"SELECT sum(increase) FROM counter_steps('{metric}')").fetchall() == [(600,)]


def test_a_series_with_another_id_on_another_date_is_still_one(db):
    query = "SELECT count(DISTINCT series_id), increase(value, ts) FROM metric_table('returning')"
    assert db.execute(query).fetchall() == [(2, 700)]


def test_rows_that_do_not_say_their_series_are_refused(db):
    with pytest.raises(duckdb.BinderException, match="series_id"):
        db.execute("SELECT increase(value, ts) FROM (SELECT ts, value FROM metric_table('apart'))")
