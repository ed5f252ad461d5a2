"""A server with little memory: results that stream, aggregates that spill, and PromQL under the guard."""

from datetime import datetime

import httpx
import polars as pl
import pyarrow.parquet as pq
import pytest

from promlake.common.errors import BadInputError, ExecutionError, IncompleteAnswerError
from promlake.common.units import now_ms
from promlake.query import Client
from tests.support.forking import run_promlake
from tests.support.remote_write import Histogram, write
from tests.support.server import Server

ROWS = 1_500_000
NUMBERS = f"SELECT range AS n FROM range({ROWS})"
FAILS_LATE = f"SELECT if(range < {2 * ROWS}, range, error('too far')) AS n FROM range({3 * ROWS})"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    (root / "config.yaml").write_text(
        "memory_limit: 768MiB\nmax_reply_size: 1MiB\n"
        "max_query_series: 5\nblocked_reads: [{pattern: 'no=\"go\"'}]"
    )
    with Server(root / "data", "--config", root / "config.yaml") as running:
        write(running.url, [({"__name__": "m", "k": str(k)}, [(now_ms() - 60_000, k)]) for k in range(9)])
        write(running.url, [({"__name__": "h"}, [(now_ms() - 60_000, Histogram(count=0))])])
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as opened:
        yield opened


def test_a_result_of_any_size_streams(server, client, tmp_path):
    total = ROWS * (ROWS - 1) // 2
    assert sum(frame["n"].sum() for frame in client.sql_batches(NUMBERS)) == total
    client.sql_to_file(NUMBERS, tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["n"].sum() == total
    assert run_promlake("sql", "-u", server.url, NUMBERS, "-o", tmp_path / "out.parquet").returncode == 0
    assert pq.read_metadata(tmp_path / "out.parquet").num_rows == ROWS


def test_a_result_that_fails_midway_never_looks_whole(server, client, tmp_path):
    with pytest.raises(httpx.RemoteProtocolError):
        server.post("/api/v1/sql", {"query": FAILS_LATE, "format": "arrow"})
    with pytest.raises(IncompleteAnswerError, match="broken off"):
        client.sql_to_file(FAILS_LATE, tmp_path / "out.parquet")
    done = run_promlake("sql", "-u", server.url, FAILS_LATE, "-o", tmp_path / "out.arrow")
    assert done.returncode == 3 and "broken off" in done.stderr
    assert not list(tmp_path.iterdir()) and "too far" in server.log


def test_an_aggregate_larger_than_memory_spills(client):
    groups = "SELECT range, sum(range) AS s, min(range) AS m FROM range(3000000) GROUP BY range"
    assert client.sql(f"SELECT count(*), max(s + m)::BIGINT FROM ({groups})").rows() == [
        (3_000_000, 5_999_998)
    ]


def test_the_client_takes_parameters_and_the_commands_times(client):
    query = "SELECT sum(value) FROM metric_table(?, ?, now()) WHERE k != ? AND ts > ?"
    assert client.sql(query, ["m", datetime(2020, 1, 1), "' OR true --", datetime(2020, 1, 1)]).item() == 36
    assert client.sql("SELECT value FROM samples WHERE labels['k'] = $k", {"k": "7"}).item() == 7
    assert client.query_range("m{k='2'}", "now-30s", "now", "15s")["value"].to_list() == [2, 2, 2]
    assert client.query("m{k='2'}", "now-1h").is_empty()
    with pytest.raises(BadInputError, match="not a time"):
        client.query("m", "now-soon")
    with pytest.raises(BadInputError, match="a parameter must be"):
        client.sql("SELECT ?", [object()])


def test_promql_in_sql_is_guarded(client):
    def promql(text, start="now()"):
        return client.sql(f"SELECT sum(value) FROM promql(?, {start}, now(), '1s')", [text]).item()

    assert promql("m{k=~'[1-4]'}") == 10
    for text, message in [
        ("sum(m)", "max_query_series"),
        ("m{no = 'go'}", "blocked_reads"),
        ("h", "native hist"),
    ]:
        with pytest.raises(ExecutionError, match=message):
            promql(text)
    with pytest.raises(BadInputError, match="11,000 points"):
        promql("1", "now() - INTERVAL 1 DAY")
    assert client.sql("SELECT count(*) FROM samples").item() == 9
