"""/api/v1/sql and the Python client. Its locks are tried only on files and listeners made here."""

import csv
import io
import math
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promlake.common.errors import BadInputError, IncompleteAnswerError, PromlakeError
from promlake.query import Client
from tests.support.peers import free_port
from tests.support.remote_write import Histogram, write
from tests.support.server import Server
from tests.support.waiting import wait_for

ENDLESS = "SELECT count(*) FROM range(1e15::BIGINT) WHERE hash(range) = 1"
TEXTS = ["=1+1", "@x", "-2+3", "\t=a", "+Inf", "-1.5", 'a,"b"\n', "x;=1", "é"]
SECRET = "made-up-secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("http")
    (root / "secret.csv").write_text(f"token\n{SECRET}\n")
    flags = (
        "--retention",
        "0",
        "--sql-max-rows",
        "50000",
        "--sql-max-memory",
        "300MiB",
        "--sql-max-spill",
        "32MiB",
    )
    with Server(root / "data", *flags, env={"SOME_TOKEN": SECRET}, python=sys.executable) as running:
        write(running.url, [({"__name__": "m", "text": text}, [(1000, 1)]) for text in TEXTS])
        running.flush()
        write(
            running.url,
            [({"__name__": "m", "text": text}, [(1000, 5), (2500, 2)]) for text in TEXTS],
            check=False,
        )
        write(running.url, [({"__name__": "h", "value": "v"}, [(1000, 7), (2000, Histogram(count=0))])])
        yield running


def ask(server, query, **form):
    return server.post("/api/v1/sql", {"query": query, **form})


def workers(server):
    return psutil.Process(server.pid).children(recursive=True)


def test_json_has_the_contracts_shape(server):
    reply = ask(server, "SELECT labels, ts, value FROM samples WHERE labels['text'] = 'é' ORDER BY ts;")
    rows = [[{"text": "é"}, "1970-01-01T00:00:01Z", 1], [{"text": "é"}, "1970-01-01T00:00:02.5Z", 2]]
    assert reply.json() == {"status": "success", "data": {"columns": ["labels", "ts", "value"], "rows": rows}}
    assert server.get("/api/v1/sql", {"query": "SELECT 1 AS a WHERE false"}).json()["data"] == {
        "columns": ["a"],
        "rows": [],
    }


def test_every_type_becomes_valid_json(server):
    cells = {
        "'nan'::DOUBLE": "NaN",
        "['inf'::DOUBLE, NULL, 0.1]": ["+Inf", None, 0.1],
        "{'a': MAP {'k': ['-inf'::FLOAT]}}": {"a": {"k": ["-Inf"]}},
        "(SELECT sum(range) FROM range(4))": 6,
        "9007199254740993": 9007199254740993,
        "1.25": 1.25,
        "NULL": None,
        "DATE '2024-01-02'": "2024-01-02",
        "'infinity'::TIMESTAMPTZ": "infinity",
        "INTERVAL 2 HOUR": "02:00:00",
        "'\\x00\\xFF'::BLOB": "00ff",
        "'a'::ENUM('a')": "a",
        "true": True,
    }
    assert ask(server, f"SELECT {', '.join(cells)}").json()["data"]["rows"] == [list(cells.values())]


def test_csv_keeps_label_values_text(server):
    reply = ask(server, "SELECT DISTINCT text AS \"=h\", -1e-9 AS n FROM metric_table('m')", format="csv")
    header, *rows = csv.reader(io.StringIO(reply.text, newline=""))
    assert header == ["'=h", "n"]
    assert sorted(rows) == sorted([("'" if i < 4 else "") + text, "-1e-09"] for i, text in enumerate(TEXTS))
    assert '"x;=1"' in reply.text


@pytest.mark.parametrize("wanted", ["json", "csv", "arrow", "parquet"])
@pytest.mark.parametrize("count", [0, 50_000, 50_001])
def test_every_format_says_when_it_is_cut(server, wanted, count):
    query = f"SELECT range AS n, md5(range::VARCHAR) AS n FROM range({count})"
    reply = ask(server, query, format=wanted)
    if count > 50_000 and wanted != "json":
        assert reply.status_code == 422 and "sql_max_rows" in reply.json()["error"]
        reply = ask(server, query, format=wanted, allow_partial="true")
    numbers = {
        "json": lambda: [row[0] for row in reply.json()["data"]["rows"]],
        "csv": lambda: [int(line.split(",")[0]) for line in reply.text.splitlines()[1:]],
        "arrow": lambda: pa.ipc.open_stream(reply.content).read_all()["n"].to_pylist(),
        "parquet": lambda: pq.read_table(io.BytesIO(reply.content))["n"].to_pylist(),
    }[wanted]()
    assert numbers == list(range(min(count, 50_000)))
    assert ("sql_max_rows" in reply.headers.get("X-Promlake-Truncated", "")) == (count > 50_000)
    if wanted == "json":
        assert (
            reply.json()["data"].get("truncated", False) == ("warnings" in reply.json()) == (count > 50_000)
        )


@pytest.mark.parametrize(
    "query",
    ["DESCRIBE samples", "SHOW TABLES", "SUMMARIZE series", "FROM main.samples -- ; DROP", "VALUES (';')",
     "PIVOT samples ON metric IN ('m') USING count(*)",
     "SELECT increase(value, ts) FROM counter_steps('m') GROUP BY labels"],
)  # fmt: skip
def test_read_only_forms_are_accepted(server, query):
    assert ask(server, query).json()["data"]["rows"]


@pytest.mark.parametrize(
    ("form", "status", "message"),
    [
        ({"query": " "}, 400, "empty"),
        ({"query": "SELEC 1"}, 400, "syntax error"),
        ({"query": "SELECT nope FROM samples"}, 400, "nope"),
        ({"query": "SELECT 1\0; SELECT 2"}, 400, "NUL"),
        ({"query": "SELECT " + "(" * 20_000 + "1" + ")" * 20_000}, 400, "de"),
        ({"query": "SELECT 1 --" + "x" * 2**20}, 400, "longer than 1MiB"),
        ({"query": "SELECT 1", "format": "xml"}, 400, "json, csv"),
        ({"query": "SELECT metric::INTEGER FROM samples"}, 422, "Conversion"),
        ({"query": "SELECT error('No such file or directory')"}, 422, "No such file"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_are_explained(server, form, status, message):
    reply = server.post("/api/v1/sql", form)
    assert (reply.status_code, message in reply.json()["error"]) == (status, True), reply.text


def test_nothing_but_the_views_can_be_reached(server):
    data, root = server.data_dir, server.data_dir.parent
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for query in [
            f"COPY (SELECT 1) TO '{data}/samples/out.parquet'",
            f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{data}/samples/out.csv'",
            f"WITH c AS (COPY (SELECT 1) TO '{data}/samples/out.csv') SELECT 1",
            f"SELECT 1; COPY (SELECT 1) TO '{root}/out.csv'",
            f"ATTACH '{root}/out.db'",
            f"EXPORT DATABASE '{root}/out'",
            f"PRAGMA import_database('{root}')",
            f"FROM enable_logging(storage = 'file', storage_path = '{data}/samples/out')",
            f"FROM '{root}/secret.csv'",
            f"DESCRIBE '{root}/secret.csv'",
            f"SUMMARIZE '{root}/secret.csv'",
            f"SELECT (SELECT content FROM system.main.READ_TEXT('{data}/promlake.json'))",
            f"FROM samples_between((FROM read_text('{root}/secret.csv')), now())",
            f"FROM query('FROM ''{root}/secret.csv''')",
            f"FROM glob('{data}/state/*')",
            f"FROM read_parquet('{data}/samples/*/*/*.parquet')",
            f"FROM '{url}/a.parquet'",
            f"INSTALL httpfs FROM '{url}'",
            "LOAD httpfs",
            "SET enable_external_access = true",
            "DROP VIEW samples",
            "SELECT promlake_plan(0, '', '[]')",
            "SELECT getenv('SOME_TOKEN')",
        ]:
            reply = ask(server, query)
            assert reply.status_code == 400 and SECRET not in reply.text, (query, reply.text)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not list(root.rglob("out*"))
    assert all("SOME_TOKEN" not in worker.environ() for worker in workers(server)[:1])
    assert ask(server, "SELECT count(*) FROM samples").json()["data"]["rows"] == [[2 * len(TEXTS) + 1]]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(DISTINCT range::VARCHAR) FROM range(200000000)",
        "SELECT length(repeat('x', 900000000 + range)) FROM range(1)",
        "SELECT len(range(200000000 + range)) FROM range(1)",
    ],
)
def test_a_greedy_query_costs_only_its_worker(server, query):
    reply = ask(server, query)
    assert reply.status_code == 422 and "sql_max_memory" in reply.json()["error"], reply.text
    assert ask(server, "SELECT 1").is_success


def test_queries_inherit_no_thread_and_no_random_state(server):
    first, second = (ask(server, "SELECT random(), uuid()").json()["data"]["rows"][0] for _ in range(2))
    assert set(first).isdisjoint(second)
    assert workers(server)[0].num_threads() == 1


def test_a_wide_result_is_cut_to_fit(server):
    reply = ask(
        server, "SELECT repeat('x', 2000) || range FROM range(50000)", format="parquet", allow_partial="true"
    )
    assert "sql_max_memory" in reply.headers["X-Promlake-Truncated"]
    assert 0 < pq.read_metadata(io.BytesIO(reply.content)).num_rows < 50_000


def test_a_hang_up_or_a_crash_ends_only_that_query(server):
    with pytest.raises(httpx.ReadTimeout):
        server.post("/api/v1/sql", {"query": ENDLESS}, timeout=2)
    wait_for(lambda: not workers(server))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, server, ENDLESS)
        wait_for(lambda: len(workers(server)) == 2)
        victim = workers(server)[1]
        assert ask(server, "SELECT 1").is_success
        victim.kill()
        assert "process died" in running.result().json()["error"]
    assert ask(server, "SELECT 1").is_success


def test_workers_end_on_timeout_when_idle_and_with_the_server(tmp_path):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    flags = ("--sql-timeout", "5s", "--sql-worker-idle-time", "1s")
    with (
        Server(tmp_path / "data", *flags, env={"TMPDIR": str(scratch)}) as server,
        ThreadPoolExecutor() as pool,
    ):
        reply = ask(server, ENDLESS)
        assert reply.status_code == 503 and "sql_timeout, which is 5s" in reply.json()["error"]
        assert ask(server, "SELECT count(*) FROM samples").json()["data"]["rows"] == [[0]]
        wait_for(lambda: not workers(server))
        assert 'promlake_sql_queries_total{outcome="timeout"} 1' in server.get("/metrics").text
        pool.submit(ask, server, ENDLESS)
        wait_for(lambda: len(workers(server)) == 2)
        query_process = workers(server)[1]
        server.kill()
        wait_for(lambda: not query_process.is_running() and not list(scratch.glob("promlake-sql-*")))


def test_the_client_returns_frames(server):
    with Client(server.url) as client:
        assert client.sql("SELECT sum(value) AS total FROM metric_table('m')").to_dicts() == [{"total": 27}]
        with pytest.raises(IncompleteAnswerError, match="cut at 50,000 rows"):
            client.sql("FROM range(60000)")
        with (
            Client(server.url, allow_partial=True) as lenient,
            pytest.warns(UserWarning, match="cut at 50,000"),
        ):
            assert len(lenient.sql("FROM range(60000)")) == 50_000
        assert client.query('m{text="é"}', datetime(1970, 1, 1, 0, 0, 3)).to_dicts() == [
            {"__name__": "m", "text": "é", "ts": datetime(1970, 1, 1, 0, 0, 3, tzinfo=UTC), "value": 2}
        ]
        frame = client.query_range("h", 1, "1970-01-01T00:00:02Z", timedelta(seconds=1))
        assert frame.select("value_1", "value").rows() == [("v", 7), ("v", None)]
        assert '"count":"0"' in frame["histogram"][1]
        assert client.query("1/0")["value"].to_list() == [math.inf]
        assert client.query('"text"')["value"].to_list() == ["text"]
        assert client.query("absent_metric").shape == (0, 2)
        with pytest.raises(BadInputError, match="parse error"):
            client.query("sum(")
    with pytest.raises(PromlakeError, match="no answer from") as raised:
        Client(f"http://ada:{SECRET}@127.0.0.1:{free_port()}").sql("SELECT 1")
    assert SECRET not in str(raised.value)
