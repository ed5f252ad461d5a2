"""What is not stored is reported, and what only looks like a repeat is stored."""

import pytest
from prometheus_client import CollectorRegistry

from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS, now_ms
from promlake.ingest.receiver import Receiver
from promlake.ingest.settings import IngestSettings
from promlake.model.tables import Table
from tests.storage.helpers import bits, metric_value, open_store, read, selectors
from tests.support.remote_write import CONTENT_TYPES, STALE, Exemplar, Histogram, Series, body, write
from tests.support.server import Server

M = {"__name__": "m", "node": "n1"}
ONE, OTHER = Histogram(3, 1.0, positive={0: 1, 2: 2}), Histogram(3, 1.0, positive={0: 2, 2: 1})


class Lake:
    def __init__(self, directory):
        self.registry = CollectorRegistry()
        self.store = open_store(directory, registry=self.registry, max_active_series_per_metric=3)
        self.receiver = Receiver(self.store, IngestSettings(), self.registry)

    def send(self, *series, **options):
        """The error, if any."""
        return self.receiver.submit(body(series), CONTENT_TYPES[1], "snappy", **options).result().error

    def collisions(self):
        return sum(metric_value(self.registry, "storage_collisions_total", table=table) for table in Table)


@pytest.fixture
def lake(tmp_path):
    lake = Lake(tmp_path)
    yield lake
    lake.receiver.close()
    lake.store.close()


def logged(caplog, reason):
    return [line for line in caplog.messages if line.startswith(f"Not stored ({reason})")]


@pytest.mark.parametrize(("first", "second"), [(1.0, 2.0), (ONE, OTHER), (1.0, ONE), (STALE, 2.0)])
@pytest.mark.parametrize("flush", [False, True])
def test_another_value_for_the_newest_time_is_refused(lake, caplog, first, second, flush):
    assert lake.send((M, [(1000, first)])) is None
    if flush and first is not STALE:
        lake.store.flush_head()
    assert lake.send((M, [(1000, first)])) is None
    for _ in range(3):
        assert 'node="n1"' in lake.send((M, [(1000, second)]))
    lake.store.flush()
    [line] = logged(caplog, "collision")
    assert ('node="n1"' in line, lake.collisions()) == (True, 3)


@pytest.mark.parametrize("times", [(1, 1, 2), (1, 2, 1), (2, 1, 1)])
def test_a_collision_within_a_request_is_refused_and_the_rest_is_stored(lake, times):
    samples = [(ts_ms, float(i)) for i, ts_ms in enumerate(times)]
    assert "refused 1:" in lake.send((M, samples))
    assert {ts_ms: value for (_, ts_ms), value in read(lake.store).items()} == {
        ts_ms: bits(value) for ts_ms, value in reversed(samples)
    }


@pytest.mark.parametrize(("first", "second"), [(1.0, 2.0), (ONE, OTHER)])
@pytest.mark.parametrize("flush", [False, True])
def test_a_late_collision_is_reported_by_the_merge_that_finds_it(lake, caplog, first, second, flush):
    lake.send((M, [(1000, first), (2000, first), (3000, first)]), (M | {"node": "n2"}, [(1000, first)]))
    if flush:
        lake.store.flush()
    assert lake.send((M, [(1000, second), (2000, first)])) is None
    lake.store.flush()
    [line] = logged(caplog, "collision")
    assert ('node="n1"' in line, lake.collisions()) == (True, 1)


@pytest.mark.parametrize(("first", "second"), [(1.0, ONE), (ONE, 1.0)])
def test_a_late_float_and_a_histogram_collide_when_they_are_flushed(lake, caplog, first, second):
    lake.send(({"__name__": "h"}, [(1000, ONE)]), (M, [(1000, first), (2000, first), (3000, first)]))
    lake.send((M, [(1000, second), (1500, second), (2000, STALE)]))
    lake.store.flush()
    [line] = logged(caplog, "collision")
    assert ('node="n1"' in line, lake.collisions()) == (True, 1)


def test_repeats_and_a_stale_marker_on_a_value_are_silent(lake, caplog):
    padded = Histogram(3, 1.0, positive={0: 1, 1: 0, 2: 2})
    for nan, histogram in [(float("nan"), ONE), (float("nan"), padded), (STALE, ONE)]:
        assert lake.send((M, [(1, nan), (2, nan)]), ({"__name__": "h"}, [(1, histogram)])) is None
    lake.store.flush()
    assert (logged(caplog, "collision"), lake.collisions()) == ([], 0)


def test_series_that_relabelling_makes_equal_collide(lake):
    lake.receiver.reconfigure(IngestSettings(write_relabel_configs=[{"action": "labeldrop", "regex": "pod"}]))
    error = lake.send((M | {"pod": "a"}, [(1, 1.0)]), (M | {"pod": "b"}, [(1, 2.0)]))
    assert '{__name__="m", node="n1"}' in error


def test_a_rule_is_not_failed_by_a_collision(lake, caplog):
    assert [lake.send((M, [(1, value)]), from_rule=True) for value in (1.0, 2.0)] == [None, None]
    assert len(logged(caplog, "collision")) == 1


def test_a_deleted_value_collides_with_nothing(lake):
    lake.send((M, [(1000, 1.0), (5000, 1.0)]))
    lake.store.delete_series(selectors("m"), 4000, 6000)
    lake.store.clean_tombstones()
    lake.send((M, [(5000, 2.0)]))
    assert lake.collisions() == 0


def test_each_reason_is_logged_apart_with_a_series_and_escaped(lake, caplog):
    for i in range(30):
        lake.send(({"__name__": f"early{i}"}, [(now_ms() + DAY_MS, 1.0)]))
        lake.send(({"__name__": "many", "A": "x" * 5000, "i": f"{i}\n\x1b\x85\u2028"}, [(1, 1.0)]))
    lake.send(({"__name__": "broken", "a": b"\xff"}, [(1, 1.0)]))
    lake.receiver.submit(b"\x05junk", "", "").exception()
    assert len(logged(caplog, "too_far_ahead")) == 10
    [line] = logged(caplog, "max_active_series_per_metric")
    assert ('__name__="many"' in line, line.isprintable(), len(line) < 1000) == (True, True, True)
    assert "broken" in logged(caplog, "invalid_labels")[0]
    assert len(logged(caplog, "whole_request")) == 1


def test_exemplars_of_one_millisecond_outlive_a_delete_beside_them(lake):
    exemplars = [Exemplar(ts_ms, 1.0, {"trace": trace}) for ts_ms in (1, 9) for trace in "ab"]
    lake.send(Series(M, [(1, 1.0)], exemplars))
    lake.store.delete_series(selectors("m"), 5, 10)
    for _ in range(2):
        with lake.store.reader() as reader:
            everything = (MIN_TIME_MS, MAX_TIME_MS)
            rows = reader.select([], *everything).read_rows(Table.EXEMPLARS, 0, 1, *everything)
        assert sorted(rows.payload["labels"].to_pylist()) == [[("trace", "a")], [("trace", "b")]]
        lake.store.flush()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data"), "--max-active-series-per-metric", "3") as server:
        yield server


def sql(server, statement):
    return server.post("/api/v1/sql", {"query": statement, "format": "csv"}).text.split()[1:]


def test_exemplars_that_differ_in_labels_are_all_kept_and_equal_ones_once(server):
    at_ms = now_ms() - 1000

    def send(*label_sets):
        exemplars = [Exemplar(at_ms, 1.0, labels) for labels in label_sets]
        write(server.url, [Series({"__name__": "traced"}, [(at_ms, 1.0)], exemplars)], 2)

    def check(traces):
        [found] = server.data("/api/v1/query_exemplars", {"query": "traced"})
        assert sorted(exemplar["labels"]["t"] for exemplar in found["exemplars"]) == traces
        assert sql(server, "SELECT exemplar_labels['t'] AS t FROM exemplars ORDER BY t") == traces

    send({"t": "a", "u": "1"}, {"t": "b"}, {"u": "1", "t": "a"})
    check(["a", "b"])
    server.flush()
    check(["a", "b"])
    send({"u": "1", "t": "a"}, {"t": "c"})
    check(["a", "b", "c"])
    server.flush()
    check(["a", "b", "c"])


def test_series_with_many_labels_and_long_values_are_stored(server):
    labels = {"__name__": "wide", "long": "x" * 17_000, "longest": "y" * 2**20}
    labels |= {f"label_{i}": str(i) for i in range(1500)}
    write(server.url, [(labels, [(now_ms() - 1000, 1.0)])])
    for _ in range(2):
        assert [one["metric"] for one in server.query('wide{label_700="700"}')["result"]] == [labels]
        assert sql(server, "SELECT length(labels['long']) FROM samples WHERE metric = 'wide'") == ["17000"]
        server.flush()


def test_a_metric_at_its_limit_is_named_in_the_log_and_by_the_status_route(server):
    series = [({"__name__": "crowded", "i": str(i)}, [(now_ms(), 1.0)]) for i in range(5)]
    assert write(server.url, series, check=False).status_code == 400
    assert 'Not stored (max_active_series_per_metric): {__name__="crowded"' in server.log
    full = [use for use in server.data("/api/v1/status/limits") if use["series"] >= use["limit"]]
    assert [(use["setting"], use["value"]) for use in full] == [("max_active_series_per_metric", "crowded")]


@pytest.mark.parametrize(("version", "is_error"), [(1, False), (2, True)])
def test_an_over_long_exemplar_is_counted_and_fails_only_a_2_0_request(lake, version, is_error):
    series = Series(M, [(1000, 1.0)], [Exemplar(1000, 1.0, {"trace": "x" * 200})])
    outcome = lake.receiver.submit(body([series], version), CONTENT_TYPES[version], "snappy").result()
    assert (outcome.error is not None, outcome.stored) == (is_error, 1)
    assert metric_value(lake.registry, "ingest_refused_total", reason="invalid_exemplar") == 1
