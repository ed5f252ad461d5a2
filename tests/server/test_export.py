"""Federation and remote read, with a real Prometheus as the client."""

import math
import re
import time

import cramjam
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promlake.common.errors import BadInputError
from promlake.model.read_messages import ReadMatcher, ReadQuery, ReadReply, ReadRequest, SeriesList
from promlake.query.api.remote_read import RemoteRead
from tests.query.engine.support import append_grid, open_store
from tests.support.peers import Prometheus
from tests.support.remote_write import CUSTOM_BUCKETS, STALE, Histogram, compress, write
from tests.support.server import Server
from tests.support.waiting import wait_for

AWKWARD = 'a "quote", a \\, a\nnew line, é,'
PROTOBUF = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"
STREAMED = ReadRequest(accepted_replies=[1, 0]).SerializeToString()
VALUES = [0.0, -0.0, 0.1, 1e6, 1.5e300, 5e-324, math.nan, math.inf, -math.inf]
HISTOGRAMS = [
    Histogram(9, 2.5, 3, 0.001, 1, positive={-2: 1, -1: 2, 70: 3}, negative={4: 2}),
    Histogram(3.5, -1.0, -4, positive={0: 3.5}),
    Histogram(3, 1.0, CUSTOM_BUCKETS, positive={0: 1, 2: 2}, custom_values=[0.1, 5.0]),
    Histogram(),
]


@pytest.fixture(scope="module")
def now(server):
    """Writes the series of job `export`."""
    now_ms = int(time.time()) * 1000

    def series(name, samples, **labels):
        return {"__name__": name, "job": "export", **labels}, samples

    history = [(now_ms - 1000 * age, float(age)) for age in range(120, -1, -1)]
    write(
        server.url,
        [
            *(series("value", [(now_ms, value)], n=str(n)) for n, value in enumerate(VALUES)),
            *(series("histogram", [(now_ms, value)], n=str(n)) for n, value in enumerate(HISTOGRAMS)),
            *(series("many", history, n=str(n)) for n in range(5000)),
            series(
                "odd.name", [(now_ms, 1.0)], **{"odd.label": AWKWARD * 20, "site": "south", "instance": "i"}
            ),
            series("ended", [(now_ms - 1000, 1.0), (now_ms, STALE)]),
            *(
                series("changing", [(now_ms - 1000, before), (now_ms, after)], job="changing", n=str(n))
                for n, (before, after) in enumerate(
                    [
                        (HISTOGRAMS[0], 1.0),
                        (1.0, HISTOGRAMS[0]),
                        (HISTOGRAMS[0], STALE),
                        (HISTOGRAMS[0], HISTOGRAMS[1]),
                    ]
                )
            ),
            series("old", [(now_ms - 600_000, 1.0)]),
        ],
    )
    return now_ms // 1000


@pytest.fixture(scope="module")
def client(server, now, tmp_path_factory):
    config = {"remote_read": [{"url": server.url + "/api/v1/read", "read_recent": True}]}
    with Prometheus(tmp_path_factory.mktemp("client"), config=config) as prometheus:
        yield prometheus


def by_labels(result, **external):
    return {
        frozenset((external | series["metric"]).items()): {k: v for k, v in series.items() if k != "metric"}
        for series in result
    }


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ('{job="export",__name__!="many"}', 14),
        ('{job="export",__name__!~"many|value"}[1h]', 7),
        ('many{n=~"4.."}[1m]', 100),
        ("sum_over_time(many[5m])", 5000),
        ('{job="changing"}[1m]', 4),
        ("nothing", 0),
    ],
)
def test_remote_read_gives_the_same_answers(server, client, now, query, count):
    reply = client.post("/api/v1/query", data={"query": query, "time": now}).json()
    assert "warnings" not in reply
    assert len(reply["data"]["result"]) == count
    assert by_labels(reply["data"]["result"]) == by_labels(server.query(query, now)["result"], site="north")


def test_remote_read_matches_external_labels(client, now):
    assert len(client.query('value{site="north"}', now)) == len(VALUES)
    assert not client.query('value{site="south"}', now)
    assert not client.query('{"odd.name",site="north"}', now)
    both = '{__name__=~"odd.name|value",n=~"0|",site%s}'
    for matcher, sites in {
        '=~"n.*"': ["north"],
        '=~".+"': ["north", "south"],
        '!="north"': ["south"],
        '!~"|south"': ["north"],
        '=""': [],
    }.items():
        assert sorted(one["metric"]["site"] for one in client.query(both % matcher, now)) == sites, matcher


def test_samples_are_those_of_the_stream(server, client, now, tmp_path):
    """A result has the form of a write, so another Prometheus can decode it."""
    reply = server.post("/api/v1/read", content=compress(request_for("job", "export")))
    (result,) = ReadReply.FromString(bytes(cramjam.snappy.decompress_raw(reply.content))).results
    few = [one for one in SeriesList.FromString(result).series if b"many" not in one]
    with Prometheus(tmp_path, "--enable-feature=native-histograms") as prometheus:
        body = compress(SeriesList(series=few).SerializeToString())
        prometheus.post("/api/v1/write", content=body).raise_for_status()
        query = '{job="export",__name__!="many"}[1h]'
        assert by_labels(prometheus.query(query, now)) == by_labels(client.query(query, now))


def test_a_stream_is_sorted_and_needs_little_memory(tmp_path):
    rng = np.random.default_rng(0)
    gaps_ms = rng.choice(
        [1000, 1001, 999, 9192, 9193, 66_536, 600_000], 40_000, p=[0.9, 0.04, 0.04, *[0.005] * 4]
    )
    ts_ms = np.cumsum(gaps_ms)
    with open_store(tmp_path / "data") as store:
        wide = [{"__name__": "wide", "n": str(n)} for n in rng.permutation(1000)]
        append_grid(store, wide, ts_ms[-1000:], rng.normal(size=(1000, 1000)))
        long = [{"__name__": "long", "n": n} for n in "ba"]
        append_grid(store, long, ts_ms, rng.normal(size=(2, len(ts_ms))).round(1))
        store.flush()
    with Server(tmp_path / "data", "--retention=0", "--max-query-memory=8MiB") as server:
        assert (
            server.post("/api/v1/read", content=compress(request_for("__name__", "wide"))).status_code == 422
        )
        stream = server.post(
            "/api/v1/read", content=compress(request_for("__name__", "wide") + STREAMED)
        ).content
        names = re.findall(rb"\x0a\x01n\x12[\x01-\x03]([0-9]+)\x12", stream)
        assert len(stream) > 8 << 20 and names == sorted(b"%d" % n for n in range(1000))
        config = {"remote_read": [{"url": server.url + "/api/v1/read", "read_recent": True}]}
        with Prometheus(tmp_path / "client", config=config) as client:
            for query in ("long[1w]", "max_over_time(wide[1w])"):
                ours, theirs = server.query(query, ts_ms[-1] / 1000), client.query(query, ts_ms[-1] / 1000)
                assert theirs and by_labels(theirs) == by_labels(ours["result"])


@pytest.mark.parametrize("protocol", ["PrometheusText1.0.0", "PrometheusProto"])
def test_prometheus_federates_the_latest_samples(server, now, tmp_path, protocol):
    job = {
        "job_name": "federate",
        "honor_labels": True,
        "metrics_path": "/federate",
        "scrape_protocols": [protocol, "OpenMetricsText1.0.0"],
        "params": {"match[]": ['{job="export"}', "value", '{job="changing"}']},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    config = {"global": {"scrape_interval": "3s"}, "scrape_configs": [job]}
    flags = ["--scrape.discovery-reload-interval=100ms", "--enable-feature=native-histograms"]
    with Prometheus(tmp_path, *flags, config=config) as prometheus:
        scraped = wait_for(lambda: prometheus.query('{job=~"export|changing",__name__!~"histogram_.*"}', now))
        classic = prometheus.query('{__name__=~"histogram_.*"}', now)
    expected = server.query('{job=~"export|changing"} unless on (__name__, n) histogram{n="2"}', now)[
        "result"
    ]
    if protocol != "PrometheusProto":
        expected = [series for series in expected if "histogram" not in series]
        assert "federates native histograms as text" in server.log
    assert len(scraped) == (5016 if protocol == "PrometheusProto" else 5011)
    assert by_labels(scraped) == by_labels(expected, site="north")
    assert {(s["metric"]["__name__"], s["metric"].get("le")): s["value"][1] for s in classic} == {
        ("histogram_bucket", "0.1"): "1",
        ("histogram_bucket", "5.0"): "1",
        ("histogram_bucket", "+Inf"): "3",
        ("histogram_sum", None): "1",
        ("histogram_count", None): "3",
    }


def test_text_leaves_native_histograms_out_as_prometheus_does(server, tmp_path):
    now_ms = int(time.time()) * 1000
    series = [
        ({"__name__": "mixed", "site": "north", "n": str(n)}, [(now_ms, value)])
        for n, value in enumerate([1.0, *HISTOGRAMS[:2]])
    ]
    with Prometheus(tmp_path, "--enable-feature=native-histograms") as prometheus:
        for url in (server.url, prometheus.url):
            write(url, series)
        assert len(prometheus.query("mixed", now_ms // 1000)) == 3
        ours, theirs = (peer.get("/federate", params={"match[]": "mixed"}) for peer in (server, prometheus))
    assert ours.status_code == theirs.status_code == 200
    comment, *lines = ours.text.splitlines()
    assert comment.startswith("# 2 native histograms are left out")
    assert list(map(sorted, lines)) == list(map(sorted, theirs.text.splitlines()))
    assert len(lines) == 2


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        (PROTOBUF, "application/vnd.google.protobuf"),
        (f"application/openmetrics-text;q=0.9,{PROTOBUF};q=0.5,*/*;q=0.1", "application/vnd.google.protobuf"),
        (f"{PROTOBUF};q=0.2,text/plain;q=0.5", "text/plain"),
        (f"{PROTOBUF};q=0", "text/plain"),
    ],
)
def test_the_scrapers_preference_chooses_the_format(server, accept, media_type):
    assert server.get("/federate", headers={"Accept": accept}).headers["content-type"].startswith(media_type)


@pytest.mark.parametrize(
    "accept",
    [
        "*/*",
        *(f"text/plain;version=0.0.4;escaping={name}" for name in ("allow-utf-8", "dots", "values")),
        "text/plain;escaping=allow-utf-8;q=0.1,application/openmetrics-text;escaping=dots,text/plain;q=0.5",
    ],
)
def test_federation_text_is_prometheuss(twins, accept):
    for matches in (["up", '{job="otel"}', '{le="0.5"}'], []):
        ours, theirs = (
            server.get("/federate", params={"match[]": matches}, headers={"Accept": accept})
            for server in (twins.promlake, twins.prometheus)
        )
        assert ours.headers["content-type"] == theirs.headers["content-type"]
        assert sorted(map(sorted, ours.text.splitlines())) == sorted(map(sorted, theirs.text.splitlines()))
    assert twins.promlake.get("/federate", {"match[]": "("}).status_code == 400


def request_for(name, value):
    query = ReadQuery(end_ms=2**63 - 1, matchers=[ReadMatcher(name=name, value=value).SerializeToString()])
    return ReadRequest(queries=[query.SerializeToString()]).SerializeToString()


def test_a_remote_read_is_refused_on_its_estimate_of_samples(tmp_path):
    with Server(tmp_path, "--max-query-samples", "10") as server:
        now_ms = int(time.time() * 1000)
        write(server.url, [({"__name__": "up"}, [(now_ms - 100 + n, 1.0) for n in range(100)])])
        reply = server.post("/api/v1/read", content=compress(request_for("__name__", "up")))
        assert reply.status_code == 422 and "would scan about 100 samples" in reply.text


def test_both_are_behind_the_guard(tmp_path):
    request = request_for("__name__", "up")
    with Server(tmp_path, "--max-query-series", "5") as server:
        for count, status in ((2, 200), (50, 422)):
            now_ms = int(time.time() * 1000)
            write(server.url, [({"__name__": "up", "n": str(n)}, [(now_ms, 1.0)]) for n in range(count)])
            assert server.get("/federate", {"match[]": "up"}).status_code == status
            for body in (request, request + STREAMED):
                assert server.post("/api/v1/read", content=compress(body)).status_code == status
        two_queries = server.post("/api/v1/read", content=compress(request.replace(b"up", b"no") * 2))
        assert bytes(cramjam.snappy.decompress_raw(two_queries.content)) == b"\x0a\x00" * 2


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"\x05garbage", "not a remote-read request"),
        (compress(b"\x0a\x04\x1a\x02\x08\x09"), "not a remote-read request"),
        (compress(bytes(5 << 20)), "at most 4MiB"),
        (compress(b"\x0a\x00" * 2000), "at most 1,000"),
        (compress(b"\x12\x01\x07"), "SAMPLES"),
    ],
    ids=["garbage", "operator", "size", "queries", "response-type"],
)
def test_bad_read_requests(server, content, reason):
    reply = server.post("/api/v1/read", content=content)
    assert reply.status_code == 400
    assert reason in reply.text


@given(st.lists(st.sampled_from(b"\x00\x01\x02\x04\x06\x08\x0a\x0b\x0c\x10\x12\x1a(\x80\xff")).map(bytes))
def test_any_request_is_read_or_refused(message):
    for body in (message, compress(message), compress(b"\x0a" + bytes([len(message) % 128]) + message)):
        try:
            read = RemoteRead(body, {})
            assert read.text.count("{") == len(read.parse())
        except BadInputError as error:
            assert str(error)
