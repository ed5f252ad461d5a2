"""What a writer is known to lack is marked for every reader, unless a partner has it."""

import shutil

import pytest

from promlake.common.units import HOUR_MS, MIN_TIME_MS, MINUTE_MS, format_time, now_ms
from promlake.storage.bucket.object_store.gaps import Absence, shared, with_absence, without
from tests.storage.bucket.support import Cluster, hours_of, open_lake, open_writer, start_together
from tests.storage.helpers import MIDNIGHT_MS, read_from, series, write
from tests.support import remote_write
from tests.support.waiting import wait_for

HALF_PAST_MS = [MIDNIGHT_MS + hour * HOUR_MS + 30 * MINUTE_MS for hour in range(8)]


def send(servers, *times_ms):
    for server in servers:
        remote_write.write(
            server.url,
            [
                remote_write.Series(
                    {"__name__": "m", "prometheus_replica": server.url}, [(t, 1.0) for t in times_ms]
                )
            ],
        )


def warnings_at(server, time_ms):
    """PromQL and SQL must agree on whether there are any."""
    promql = server.get("/api/v1/query", {"query": "m", "time": time_ms / 1000}).json()
    table = f"metric_table('m', '{format_time(time_ms - MINUTE_MS)}', '{format_time(time_ms + 1)}')"
    sql = server.post("/api/v1/sql", {"query": f"SELECT count(*) FROM {table}"}).json()
    assert promql["status"] == sql["status"] == "success", (promql, sql)
    assert bool(promql.get("warnings")) == bool(sql.get("warnings")), (promql, sql)
    return " ".join(promql.get("warnings", []))


def warned_hours(source, hours=range(4)):
    def is_warned(hour):
        with source.reader() as reader:
            read_from(reader, "", MIDNIGHT_MS + hour * HOUR_MS, MIDNIGHT_MS + (hour + 1) * HOUR_MS - 1)
            return bool(reader.warnings)

    return list(filter(is_warned, hours))


def test_a_pair_warns_of_exactly_what_neither_writer_has(tmp_path):
    uploaded, early, both, missed, later, late = HALF_PAST_MS[1:6] + HALF_PAST_MS[:1]
    with Cluster(tmp_path) as cluster:
        a, b = (cluster.server(name, "--writer-id", name, "--writer-group", "pair") for name in "ab")
        _, node = start_together(cluster, a, cluster.server("query", "--role", "query"))
        send([a], uploaded)
        a.flush()
        send([a], early)
        b.start()
        send([a, b], both - 30 * MINUTE_MS, both + 30 * MINUTE_MS - 1)
        b.stop()
        send([a], missed)
        b.start()
        send([a, b], later - 30 * MINUTE_MS, later)
        assert not any(warnings_at(node, time_ms) for time_ms in (early, missed))
        assert [found["metric"] for found in node.query("m", later / 1000)["result"]] == [{"__name__": "m"}]
        send([a], late)
        a.kill()  # Before any heartbeat could tell of that hour.
        for time_ms in (late, early, missed):
            assert "writer 'a'" in warnings_at(node, time_ms)
        assert not any(warnings_at(node, time_ms) for time_ms in (uploaded, both, later))

        # It keeps `state/`, or its start would wait to see whether the first is alive.
        for path in a.data_dir.iterdir():
            if path.name != "state":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in a.data_dir.glob("state/store*"):
            path.unlink()
        a.start()
        wait_for(lambda: "lost its disk" in warnings_at(node, missed))
        assert all(
            "lost its disk" in warnings_at(a, time_ms) for time_ms in (late, early, both, missed, later)
        )
        assert not warnings_at(a, uploaded) and not warnings_at(a, now_ms() + 2 * HOUR_MS)
        assert "lost its disk" in warnings_at(node, early)
        assert not any(warnings_at(node, time_ms) for time_ms in (uploaded, both, later))

        for note in a.data_dir.glob("quarantine/*.note.json"):
            note.unlink()
        wait_for(lambda: not a.get("/api/v1/labels").json().get("warnings"))
        assert not warnings_at(node, missed)


def test_a_gap_outlasts_disks_and_restarts_and_ends_when_its_disk_returns(tmp_path, bucket):
    with open_writer(tmp_path / "first", bucket) as store:
        write(store, hours_of("up", [0]))
        store.flush()
        write(store, hours_of("up", [2]))
    for name in ("second", "second", "third"):
        with open_writer(tmp_path / name, bucket) as store:
            assert warned_hours(store) == [2]
    with open_lake(tmp_path / "query", bucket, "main") as lake:
        assert warned_hours(lake) == []  # It is listed as retired.
    with open_writer(tmp_path / "first", bucket) as store:
        assert warned_hours(store) == []


def test_a_restored_snapshot_has_a_gap_and_a_whole_copy_has_none(tmp_path, bucket):
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, hours_of("up", [1]))
        shutil.copytree(tmp_path / "data/snapshots" / store.snapshot(), tmp_path / "snapshot")
        write(store, hours_of("up", [3]))
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    with open_writer(tmp_path / "copy", bucket) as store:
        assert warned_hours(store) == []
    with open_writer(tmp_path / "snapshot", bucket) as store:
        assert 3 in warned_hours(store) and 0 not in warned_hours(store)


@pytest.mark.parametrize("starts", [2, 100])
def test_absences_are_few_and_none_is_forgotten(starts):
    absences = (Absence(MIN_TIME_MS, -10, -1),)
    spans = [(10 * start, 10 * start + 3) for start in range(starts)]
    for span in spans:
        absences = with_absence(absences, Absence(*span, span[1]))
    kept = [absence[:2] for absence in absences]
    assert len(kept) <= 32 and without(spans, kept) == [] and shared([(-9, -1)], kept) == []


def test_a_copy_that_its_writer_may_have_outlived_has_a_gap(tmp_path, bucket, clock):
    clock.set(HALF_PAST_MS[1])
    with open_writer(tmp_path / "data", bucket) as store:
        write(store, [(series("up"), now_ms(), 1.0)])
        store.bucket_link.publisher.heartbeat()
        shutil.copytree(tmp_path / "data/snapshots" / store.snapshot(), tmp_path / "snapshot")
        clock.let_pass(MINUTE_MS)
        write(store, [(series("up"), now_ms(), 1.0)])
        store.bucket_link.publisher.heartbeat()
        with open_writer(tmp_path / "snapshot", bucket) as restored:
            assert warned_hours(restored) == [1]
