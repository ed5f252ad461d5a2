"""`increase` and `rate` answer for one series, and refuse any mixture."""

import duckdb
import pytest

from promlake.common.errors import BadInputError, ExecutionError
from promlake.common.units import DAY_MS
from promlake.query import Client, connect
from promlake.storage.settings import StoreSettings
from promlake.storage.store import Store
from tests.storage.helpers import batch_of, series
from tests.support.forking import run_promlake
from tests.support.server import Server


def counter(metric, k, start_ms, first):
    return [(series(metric, k=k), start_ms + 15_000 * i, first + 15.0 * i) for i in range(21)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("counters")
    writes = [
        counter("apart", "a", 0, 0) + counter("apart", "b", 7000, 1e6),
        # Together these two look like one series that never falls.
        counter("alike", "a", 0, 0) + counter("alike", "b", 7000, 7),
        counter("days", "a", 0, 0) + counter("days", "b", 3 * DAY_MS, 1e6),
        counter("a_total", "twins", 0, 0) + counter("b_total", "twins", 7000, 1e6),
        counter("returning", "a", 0, 0),
        counter("returning", "a", 9 * DAY_MS, 400),
    ]
    for points in writes:
        with Store(directory, StoreSettings(retention="0"), background=False) as store:
            store.append([batch_of(points)])
            store.flush()
    return directory


@pytest.fixture(scope="module")
def db(directory):
    with connect(directory) as connection:
        yield connection


@pytest.mark.parametrize("metric", ["apart", "alike", "days"])
@pytest.mark.parametrize("call", ["increase(value, ts)", "rate(value, ts)", "increase(value, ts, s)"])
def test_several_series_are_an_error(db, metric, call):
    with pytest.raises(duckdb.Error, match="one series in each group"):
        db.execute(f"SELECT {call} FROM metric_table('{metric}') s").fetchall()


@pytest.mark.parametrize("metric", ["apart", "alike", "days"])
def test_each_series_has_its_own_answer(db, metric):
    query = f"""SELECT increase(value, ts), rate(value, ts), rate(value, ts, s)
        FROM metric_table('{metric}') s GROUP BY k"""
    assert db.execute(query).fetchall() == [(300, 1, 1)] * 2
    assert db.execute(f"SELECT sum(increase) FROM counter_steps('{metric}')").fetchall() == [(600,)]


def test_a_series_with_another_id_on_another_date_is_still_one(db):
    query = "SELECT count(DISTINCT series_id), increase(value, ts) FROM metric_table('returning')"
    assert db.execute(query).fetchall() == [(2, 700)]


def test_rows_that_do_not_say_their_series_are_refused(db):
    with pytest.raises(duckdb.BinderException, match="series_id"):
        db.execute("SELECT increase(value, ts) FROM (SELECT ts, value FROM metric_table('apart'))")


@pytest.mark.parametrize("function", ["increase", "rate"])
@pytest.mark.parametrize(
    "third", ["", ", s", ", labels", ", labels['k']", ", (metric, labels)", ", 1", ", NULL"]
)
def test_no_argument_makes_two_metrics_one_series(db, function, third):
    query = f"SELECT {function}(value, ts{third}) FROM samples s WHERE labels['k'] = 'twins' GROUP BY labels"
    with pytest.raises(duckdb.Error, match=r"one series in each group|struct"):
        db.execute(query).fetchall()


JOINS = [
    """SELECT 'é' AS e, increase(s.value, s.ts{s}), RATE(s.value * 2, s.ts{s} )
        FROM samples s JOIN series r ON s.series_id = r.series_id AND s.date = r.date
        WHERE r.metric = 'apart' GROUP BY r.labels""",
    """SELECT 'é' AS e, increase(s.value, s.ts{s}), rate(s.value, s.ts{s}) + rate("r".value, r.ts{r})
        FROM metric_table('apart') s JOIN metric_table('alike') r USING (k, ts) GROUP BY k""",
]


@pytest.mark.parametrize("query", JOINS)
def test_in_a_join_the_table_is_the_third_argument(db, query):
    assert db.execute(query.format(s=", s", r=", r")).fetchall() == [("é", 300, 2)] * 2


def test_the_server_and_the_command_find_the_table_in_a_join(directory):
    queries = [query.format(s="", r="") for query in JOINS]
    with Server(directory, "--retention", "0") as server, Client(server.url) as client:
        assert [client.sql(query).rows() for query in queries] == [[("é", 300, 2)] * 2] * 2
        with pytest.raises(ExecutionError, match="one series in each group"):
            client.sql(queries[0].removesuffix("GROUP BY r.labels"))
        with pytest.raises(BadInputError, match=r"increase\(s.value, s.ts, s\)"):
            client.sql("SELECT increase(value, ts) FROM samples, series")
    output = run_promlake("sql", "-d", directory, "-f", "csv", f"SELECT 1; {queries[0]};").stdout
    assert output.splitlines()[1:] == ["é,300.0,2.0"] * 2
