"""When samples may be missing, a reply warns of it, or fails."""

import asyncio
from contextlib import closing

import orjson
import pytest

from promlake.common.errors import IncompleteAnswerError
from promlake.common.units import HOUR_MS, now_ms
from promlake.query.api.completeness import only_if_complete
from promlake.query.api.queries import Query
from promlake.query.api.reads import Reads
from promlake.query.engine.engine import Engine, Grid
from promlake.query.engine.provisional import PARTIAL_WARNING
from promlake.query.engine.settings import EngineSettings
from promlake.query.guard.read import Kind, Read
from promlake.query.guard.requester import Requester
from tests.query.guard.support import body_of
from tests.rules.rig import Rig, group
from tests.server.test_export import PROTOBUF, request_for
from tests.storage.helpers import batch_of, open_store, series
from tests.support.remote_write import compress, write
from tests.support.server import Server
from tests.support.waiting import wait_for

WARNING_ROUTES = [
    "query",
    "query_range",
    "query_exemplars",
    "query_cost",
    "series",
    "labels",
    "label/job/values",
    "metadata",
    "status/tsdb",
    "status/usage",
]


def exports(server):
    return [
        server.get("/federate", {"match[]": "up"}),
        server.get("/federate", {"match[]": "up"}, headers={"Accept": PROTOBUF}),
        server.post("/api/v1/read", content=compress(request_for("__name__", "up"))),
    ]


def damage(data_dir):
    for path in [*data_dir.glob("samples/*/*/*.parquet"), *data_dir.glob("hot/*")]:
        content = path.read_bytes()
        path.write_bytes(content[:4] + bytes(len(content) - 4))


@pytest.fixture(scope="module")
def half_a_cluster(tmp_path_factory):
    """A query node, one of whose two writers is down."""
    root = tmp_path_factory.mktemp("half")
    bucket = ["--object-store", f"file://{root}/bucket"]
    with (
        Server(root / "a", *bucket, "--writer-id", "a") as a,
        Server(root / "b", *bucket, "--writer-id", "b") as b,
        Server(root / "query", *bucket, "--role", "query") as query,
    ):
        for job, writer in (("a", a), ("b", b)):
            write(
                writer.url, [({"__name__": name, "job": job}, [(now_ms(), 1.0)]) for name in ("up", "idle")]
            )
        wait_for(lambda: len(query.query("up")["result"]) == 2)
        assert [reply.status_code for reply in exports(query)] == [200] * 3
        for server in (a, query):
            report = server.data("/api/v1/status/usage")
            assert (report["unused"], report["isKnown"]) == ([], False)
        b.kill()
        yield query


def test_exports_fail_while_a_writer_is_down(half_a_cluster):
    for reply in exports(half_a_cluster):
        assert (reply.status_code, reply.json()["errorType"]) == (503, "incomplete")
        assert "'b'" in reply.text


@pytest.mark.parametrize("route", WARNING_ROUTES)
@pytest.mark.parametrize("selector", ["up", "only_at_the_absent_writer"])
def test_the_other_reads_warn(half_a_cluster, route, selector):
    end = now_ms() / 1000
    params = {"query": selector, "match[]": selector, "start": end - 600, "end": end, "step": 60}
    assert "'b'" in " ".join(half_a_cluster.get(f"/api/v1/{route}", params).json()["warnings"])


def test_exports_fail_on_damage(tmp_path):
    with Server(tmp_path) as server:
        write(server.url, [({"__name__": "up"}, [(now_ms(), 1.0)])])
        server.flush()
        damage(tmp_path)
        for reply in exports(server):
            assert reply.status_code == 503 and ".parquet" in reply.text


def test_a_value_that_a_rule_computed_from_part_of_its_samples_warns_wherever_it_is_read(tmp_path):
    async def ask(reads, time_ms):
        read = Query(reads.results, reads.provisional, "total", Grid.instant(time_ms))
        return orjson.loads(await body_of(await reads.serve(Requester(), read)))

    with Rig(tmp_path, group({"record": "total", "expr": "count_over_time(up[3h])"})) as rig:
        rig.write([({"__name__": "up"}, [(rig.now_ms - 2 * HOUR_MS, 1.0)])])
        rig.store.flush()
        damage(rig.data_dir)
        rig.write([({"__name__": "up"}, [(rig.now_ms, 1.0)])])
        rig.run(1)
        reply = asyncio.run(ask(rig.reads, rig.now_ms))
    assert (reply["data"]["result"][0]["value"][1], reply["warnings"]) == ("1", [PARTIAL_WARNING])


def test_a_warning_that_appears_midway_breaks_the_reply_off(tmp_path):
    time_ms, sent = now_ms(), []

    def chunks(reader):
        yield bytes(1 << 20)
        reader.select([], time_ms, time_ms).read(0, 1, time_ms, time_ms)
        yield b"the rest"

    class Export(Read):
        def answer(self, attempt):
            return only_if_complete(attempt.reader, chunks(attempt.reader))

    async def keep(piece):
        sent.append(piece)

    async def read(reads):
        reply = await reads.serve(Requester(), Export(Kind.FEDERATE, "up"))
        with pytest.raises(IncompleteAnswerError, match="parquet"):
            await reply.send(keep)

    with closing(open_store(tmp_path)) as store, closing(Engine(EngineSettings())) as engine:
        store.append([batch_of([(series("up"), time_ms, 1.0)])])
        store.flush()
        damage(tmp_path)
        with closing(Reads(store, engine)) as reads:
            asyncio.run(read(reads))
    assert b"".join(sent) == bytes(1 << 20)
