"""Against a real S3 server."""

from concurrent.futures import ThreadPoolExecutor

import obstore.store
import pytest

from promlake.common.units import HOUR_MS
from tests.storage.bucket.support import Cluster, files_in
from tests.storage.helpers import MIDNIGHT_MS, read_glob
from tests.support.peers import Minio
from tests.support.remote_write import Exemplar, Histogram, Series, write
from tests.support.waiting import wait_for

HOURS = 340
END_MS = MIDNIGHT_MS + HOURS * HOUR_MS


def count(server, hours=HOURS + 1):
    return server.get(
        "/api/v1/query", {"query": f"sum(count_over_time(up[{hours}h]))", "time": END_MS / 1000}
    )


def counted(server, hours=HOURS + 1):
    return int(count(server, hours).raise_for_status().json()["data"]["result"][0]["value"][1])


def uploads(server):
    lines = server.get("/metrics").text.splitlines()
    return sum(float(line.split()[1]) for line in lines if 'store_requests_total{operation="put"}' in line)


def test_a_thousand_objects_through_an_outage_a_crash_and_a_lost_disk(tmp_path):
    times_ms = range(MIDNIGHT_MS, END_MS, HOUR_MS)
    history = [Series({"__name__": "up", "node": node}, [(t, 1.0) for t in times_ms]) for node in "ab"]
    history.append(
        Series(
            {"__name__": "latency"},
            [(t, Histogram()) for t in times_ms],
            [Exemplar(t, 1, {"a": "b"}) for t in times_ms],
        )
    )
    with (
        Minio(tmp_path / "minio") as s3,
        Cluster(tmp_path, s3.bucket_url(), s3.client_environment) as cluster,
    ):
        writer = cluster.writer("a", "--object-cache-size", "0")
        write(writer.url, history)
        with ThreadPoolExecutor() as pool:
            flushing = pool.submit(writer.post, "/api/v1/admin/flush")
            wait_for(lambda: uploads(writer) > 200)
            s3.kill()
            assert flushing.result().status_code == 503

            write(writer.url, [Series({"__name__": "up", "node": "a"}, [(END_MS, 1.0)])])
            assert counted(writer, 1) == 1
            during = count(writer)
            assert during.status_code == 503 or counted(writer) == 2 * HOURS + 1

            s3.start()
            before = uploads(writer)
            pool.submit(writer.post, "/api/v1/admin/flush")
            wait_for(lambda: uploads(writer) > before + 100)
            writer.kill()
        writer.start().flush()
        wait_for(lambda: not files_in(writer.data_dir, "samples/*/*/*.parquet"))
        assert counted(writer) == 2 * HOURS + 1
        writer.stop()

        options = {name.lower(): value for name, value in s3.client_environment.items()}
        store = obstore.store.from_url(s3.bucket_url(), config=options, client_options={"allow_http": True})
        keys = [entry["path"] for entry in store.list().collect() if entry["path"].endswith(".parquet")]
        assert len([key for key in keys if not key.startswith("writers/")]) > 1000
        for key in (key for key in keys if key.startswith(("samples/", "series/"))):
            (tmp_path / "copy" / key).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "copy" / key).write_bytes(bytes(store.get(key).bytes()))
        assert len(read_glob(tmp_path / "copy")) == 2 * HOURS + 1

        replacement = cluster.server("empty", "--writer-id", "a").start()
        node = cluster.query_node("--unreachable-writers", "error")
        assert counted(replacement) == counted(node, 100) + 2 * (HOURS - 99) == 2 * HOURS + 1
        s3.kill()
        failed = count(node)
        assert failed.status_code == 503 and "object store" in failed.json()["error"]
        s3.start()
        assert wait_for(lambda: count(node).is_success) and counted(node) == 2 * HOURS + 1
        assert s3.client_environment["AWS_SECRET_ACCESS_KEY"] not in writer.log + node.log

        wrong = Cluster(
            tmp_path, s3.bucket_url("other"), s3.client_environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
        )
        with wrong, pytest.raises(RuntimeError, match="check object_store, its options and the credentials"):
            wrong.writer("b")
