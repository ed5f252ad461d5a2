"""OTLP through a real server, sent by the real SDK and as hand-made requests."""

import gzip
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource

from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT
from tests.support.server import Server
from tests.support.waiting import wait_for

PATH = "/api/v1/otlp/v1/metrics"
PROTOBUF, JSON = {"content-type": "application/x-protobuf"}, {"content-type": "application/json"}
NOW = int(time.time()) - 60
LONG_LOOKBACK = ("--lookback-delta", "2h")  # NOW is when the tests were collected.
CUMULATIVE, DELTA = 2, 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("otlp")
    (root / "settings.yaml").write_text(
        "otlp_promote_resource_attributes: [k8s.namespace.name]\n"
        "write_relabel_configs: [{action: labeldrop, regex: secret}]\n"
        "max_write_decompressed_size: 1MiB\nmax_write_queue_size: 1MiB\nmax_label_size: 20KiB\n"
    )
    with Server(root / "data", "--config", root / "settings.yaml", *LONG_LOOKBACK) as running:
        yield running


def attributes(values):
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]


def point(seconds=NOW, labels=None, **fields):
    return {"timeUnixNano": str(seconds * 10**9), "attributes": attributes(labels or {}), **fields}


def gauge(name, *points):
    return {"name": name, "gauge": {"dataPoints": points}}


def cumulative(kind, name, *points, temporality=CUMULATIVE):
    return {"name": name, kind: {"aggregationTemporality": temporality, "dataPoints": points}}


def document(*metrics, resource=None):
    group = {"resource": {"attributes": attributes(resource or {})}, "scopeMetrics": [{"metrics": metrics}]}
    return json.loads(json.dumps({"resourceMetrics": [group]}))


def encoded(*metrics, resource=None):
    message = json_format.ParseDict(document(*metrics, resource=resource), ExportMetricsServiceRequest())
    return message.SerializeToString()


def send(server, *metrics, resource=None):
    return server.post(PATH, content=encoded(*metrics, resource=resource), headers=PROTOBUF)


def values(server, expression, at=None, by="__name__"):
    return {row["metric"].get(by): float(row["value"][1]) for row in server.query(expression, at)["result"]}


def test_the_sdk_sends_every_kind(server):
    exporter = OTLPMetricExporter(server.url + PATH, compression=Compression.Gzip)
    service = {"service.namespace": "vision", "service.name": "vit", "service.instance.id": "rank-0"}
    provider = MeterProvider(
        [PeriodicExportingMetricReader(exporter)],
        Resource(service | {"k8s.namespace.name": "vision", "host.name": "node-7"}),
        views=[View(instrument_name="sdk.wait", aggregation=ExponentialBucketHistogramAggregation())],
    )
    meter = provider.get_meter("test")
    span = trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(1)))
    meter.create_counter("sdk.read", "By", "What was read").add(5, {"shard.id": 3, "secret": "x"})
    meter.create_up_down_counter("sdk.queued", "1").add(-2)
    meter.create_gauge("sdk.busy", "1").set(0.25)
    step = meter.create_histogram("sdk.step", "s", explicit_bucket_boundaries_advisory=[0.5, 2])
    step.record(0.25)
    step.record(1, context=trace.set_span_in_context(span))
    wait = meter.create_histogram("sdk.wait", "s")
    for seconds in (0, 4, 4, 4.001):
        wait.record(seconds)
    provider.shutdown()

    identity = {"job": "vision/vit", "instance": "rank-0", "k8s_namespace_name": "vision"}
    (counter,) = server.query("sdk_read_bytes_total")["result"]
    assert counter["metric"] == identity | {"__name__": "sdk_read_bytes_total", "shard_id": "3"}
    assert values(server, '{__name__=~"sdk_.*", le="", __name__!~".*wait.*"}') == {
        "sdk_read_bytes_total": 5,
        "sdk_queued": -2,
        "sdk_busy_ratio": 0.25,
        "sdk_step_seconds_sum": 1.25,
        "sdk_step_seconds_count": 2,
    }
    assert values(server, "sdk_step_seconds_bucket", by="le") == {"0.5": 1, "2": 2, "+Inf": 2}
    buckets = server.query("sdk_wait_seconds")["result"][0]["histogram"][1]["buckets"]
    assert [(float(upper), count) for *_, upper, count in buckets] == [
        (1e-128, "1"),
        (4, "2"),
        (pytest.approx(4 * 2 ** (1 / 256)), "1"),
    ]
    (info,) = server.query('target_info{job="vision/vit"}')["result"]
    assert info["metric"] == identity | {"__name__": "target_info", "host_name": "node-7"}
    (traced,) = server.data("/api/v1/query_exemplars", {"query": "sdk_step_seconds_bucket"})
    assert traced["seriesLabels"]["le"] == "2"
    assert traced["exemplars"][0]["labels"] == {"trace_id": f"{0xABC:032x}", "span_id": f"{0xDEF:016x}"}
    metadata = server.data("/api/v1/metadata", {})
    assert metadata["sdk_read_bytes_total"] == [{"type": "counter", "help": "What was read", "unit": "bytes"}]
    assert [metadata[name][0]["type"] for name in ("sdk_queued", "sdk_step_seconds")] == [
        "gauge",
        "histogram",
    ]


def test_the_manuals_training_loop_appears_beside_its_gpus(server):
    section = (CHECKOUT / "docs/ingest.md").read_text().partition("## OTLP")[2]
    program, query = (re.search(rf"```{kind}\n(.*?)```", section, re.S)[1] for kind in ("python", "promql"))
    endpoint = re.search(r"OTEL_EXPORTER_OTLP_ENDPOINT=http://[^/]*(\S*)`", section)[1]
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url + endpoint, "POD": "llm-0"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, check=True, timeout=120)
    gpus = [({"exported_pod": pod, "gpu": str(n)}, n) for pod, n in [("llm-0", 90), ("llm-0", 80), ("x", 1)]]
    write(server.url, [({"__name__": "DCGM_FI_DEV_GPU_UTIL", **gpu}, [(NOW * 1000, n)]) for gpu, n in gpus])
    assert values(server, query) == {"train_loss": 0.01, None: 85}


def test_json_has_ids_in_hexadecimal_and_may_have_unknown_fields(server):
    exemplar = point(asInt=1, traceId="5B8EFFF798038103D269B633813FC60C", spanId="eee19b7ec3c1b174")
    exemplar["filteredAttributes"] = attributes({"too.long": "x" * 100})
    quantiles = [{"value": 1}, {"quantile": 0.99, "value": "Infinity"}]
    request = document(
        cumulative("sum", "json.sum", point(asInt="7", exemplars=[exemplar], fromTheFuture=1)),
        {"name": "json.lag", "summary": {"dataPoints": [point(count=3, sum=4.5, quantileValues=quantiles)]}},
    )
    body = gzip.compress(json.dumps(request).encode())
    headers = {"content-type": "application/json; charset=utf-8", "content-encoding": "gzip"}
    reply = server.post(PATH, content=body, headers=headers)
    assert (reply.status_code, reply.json()) == (200, {})
    stored = values(server, '{__name__=~"json_.*", quantile=""}')
    assert stored == {"json_sum": 7, "json_lag_count": 3, "json_lag_sum": 4.5}
    assert values(server, "json_lag", by="quantile") == {"0": 1, "0.99": float("inf")}
    (traced,) = server.data("/api/v1/query_exemplars", {"query": "json_sum"})
    ids = {"trace_id": "5b8efff798038103d269b633813fc60c", "span_id": "eee19b7ec3c1b174"}
    assert traced["exemplars"][0]["labels"] == ids


def test_no_recorded_value_ends_every_kind_of_series(server):
    def metrics(**fields):
        buckets = {"count": 1, "sum": 1, **fields}
        return [
            gauge("gone.gauge", point(**fields) if fields.get("flags") else point(asDouble=1, **fields)),
            cumulative(
                "histogram", "gone.classic", point(explicitBounds=[1], bucketCounts=[1, 0], **buckets)
            ),
            cumulative("exponentialHistogram", "gone.native", point(zeroCount=1, **buckets)),
            {"name": "gone.summary", "summary": {"dataPoints": [point(quantileValues=[{}], **buckets)]}},
        ]

    assert send(server, *metrics(seconds=NOW - 10), *metrics(flags=1)).content == b""
    assert values(server, 'count({__name__=~"gone_.*"})', NOW - 1) == {None: 9}
    assert values(server, 'count({__name__=~"gone_.*"})', NOW) == {}


@pytest.mark.parametrize(("ages", "expected"), [((400, 0), [400, 250, 100, 0]), ((150_000, 0), [150_000, 0])])
def test_target_info_covers_the_points(server, ages, expected):
    job = f"covered-{ages[0]}"
    points = [point(NOW - age, asDouble=1) for age in ages]
    assert send(server, gauge("covered", *points), resource={"service.name": job, "a": "b"}).content == b""
    (info,) = server.query(f'target_info{{job="{job}"}}[7d]')["result"]
    assert [NOW - seconds for seconds, _ in info["values"]] == expected


@pytest.mark.parametrize("kind", ["sum", "histogram", "exponentialHistogram"])
@pytest.mark.parametrize("temporality", [DELTA, 0])
def test_delta_temporality_is_refused_with_the_remedy(server, kind, temporality):
    delta = cumulative(kind, "delta", point(), point(NOW + 1), temporality=temporality)
    alone = send(server, delta, resource={"service.name": "deltas", "a": "b"})
    assert alone.status_code == 400
    assert "TEMPORALITY_PREFERENCE=cumulative" in Status.FromString(alone.content).message
    partial = server.post(PATH, json=document(delta, gauge("beside.delta", point(asDouble=1)))).json()
    assert partial["partialSuccess"]["rejectedDataPoints"] == "2"
    assert list(values(server, '{__name__=~".*delta.*"}')) == ["beside_delta"]
    assert "Not stored (delta_temporality)" in server.log


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (gauge("bad", point()), "no value"),
        (gauge("bad", point(asDouble=1, labels={"..": "x"})), "rename"),
        (gauge("bad", point(asDouble=1, labels={"long": "x" * 30_000})), "max_label_size"),
        (gauge("bad", point(NOW + 86_400, asDouble=1)), "ahead"),
        (cumulative("exponentialHistogram", "bad", point(count=2, zeroCount=1)), "add up"),
        (cumulative("exponentialHistogram", "bad", point(scale=-5)), "schema"),
    ],
)
def test_a_bad_point_is_refused_alone(server, metric, cause):
    reply = send(server, metric, gauge("good", point(asDouble=1, labels={"cause": cause})))
    partial = ExportMetricsServiceResponse.FromString(reply.content).partial_success
    assert (reply.status_code, partial.rejected_data_points) == (200, 1)
    assert cause in partial.error_message
    assert values(server, f'good{{cause="{cause}"}} or bad') == {"good": 1}


def wide_histogram(buckets):
    fields = {"explicitBounds": list(range(buckets)), "bucketCounts": [0] * (buckets + 1)}
    return cumulative("histogram", "wide", point(labels={"a": "x" * 10_000}, **fields))


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"\xff\xff", PROTOBUF, 400, "protobuf"),
        (b"x", PROTOBUF | {"content-encoding": "gzip"}, 400, "gzip"),
        (b"", PROTOBUF | {"content-encoding": "br"}, 415, "gzip"),
        (b"", {"content-type": "text/plain"}, 415, "application/json"),
        (gzip.compress(bytes(2**21)), PROTOBUF | {"content-encoding": "gzip"}, 413, "max_write_decompressed"),
        (encoded(wide_histogram(1000)), PROTOBUF, 413, "expand"),
        (b"[1]", JSON, 400, "JSON"),
        (b"[" * 100_000, JSON, 400, "JSON"),
        (b'{"resourceMetrics": [7]}', JSON, 400, "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_status_in_its_own_encoding(server, body, headers, status, cause):
    reply = server.post(PATH, content=body, headers=headers)
    message = reply.json()["message"] if headers == JSON else Status.FromString(reply.content).message
    assert (reply.status_code, cause in message) == (status, True), message


def test_a_request_that_expands_past_one_write_is_stored_whole(server):
    assert send(server, wide_histogram(200)).content == b""
    assert values(server, "count(wide_bucket)") == {None: 201}


def test_damaged_requests_never_end_the_translator(server):
    exemplars = [point(asDouble=1, filteredAttributes=attributes({"a": "b"}))]
    sides = {"positive": {"offset": -3, "bucketCounts": [1, 1]}, "scale": 12, "count": 2}
    request = document(
        cumulative("histogram", "fuzz.a", point(explicitBounds=[1, 2], bucketCounts=[1, 0, 1], count=2)),
        cumulative("exponentialHistogram", "fuzz.b", point(exemplars=exemplars, **sides)),
        resource={"service.name": "fuzz", "a": "b"},
    )
    message = json_format.ParseDict(request, ExportMetricsServiceRequest(), ignore_unknown_fields=True)
    generator, statuses = random.Random(1), set()
    for whole, headers in [
        (message.SerializeToString(), PROTOBUF),
        (json.dumps(request).encode(), JSON),
    ] * 100:
        body = bytearray(whole)
        body[generator.randrange(len(body))] = generator.choice([generator.randrange(256), *b'"19-'])
        statuses.add(server.post(PATH, content=bytes(body), headers=headers).status_code)
    assert statuses == {200, 400}


def translator_of(server):
    (process,) = [child for child in psutil.Process(server.pid).children() if "otlp" in child.cmdline()[-1]]
    return process


def test_a_full_queue_turns_away_only_otlp(server):
    large = [gauge("queued", *[point(asDouble=1, labels={"a": letter * 20_000}) for letter in "abcdefgh"])]
    assert send(server, *large).status_code == 200
    translator = translator_of(server)
    translator.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(2) as threads:
        try:
            replies = [threads.submit(send, server, *large) for _ in range(2)]
            (refused,) = wait_for(lambda: [reply.result() for reply in replies if reply.done()])
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            write(server.url, [({"__name__": "meanwhile"}, [(NOW * 1000, 1)])])
            assert values(server, "meanwhile") == {"meanwhile": 1}
        finally:
            translator.kill()
    assert [reply.result().status_code for reply in replies] == [503, 503]
    assert send(server, *large).status_code == 200


def test_it_needs_the_write_scope_and_outlasts_a_kill(tmp_path):
    clients = [{"name": scope, "token": scope * 8, "scopes": [scope]} for scope in ("read", "write")]
    (tmp_path / "auth.yaml").write_text(json.dumps({"clients": clients}))
    reader, writer = ({"authorization": f"Bearer {client['token']}"} for client in clients)
    with Server(tmp_path / "data", "--auth-file", tmp_path / "auth.yaml", headers=reader) as server:
        request = document(gauge("kept", point(asDouble=3)))
        assert server.post(PATH, json=request).status_code == 403
        assert server.post(PATH, json=request, headers=writer).status_code == 200
        translator = translator_of(server)
        server.kill()
        wait_for(lambda: not translator.is_running() or translator.status() == psutil.STATUS_ZOMBIE)
        assert values(server.start(), "kept", NOW) == {"kept": 3}


def test_a_stop_finishes_the_request_in_hand(tmp_path):
    with Server(tmp_path / "data") as server, ThreadPoolExecutor(2) as threads:
        reply = threads.submit(send, server, gauge("in.hand", point(asDouble=3)))
        wait_for(lambda: any("otlp" in each.cmdline()[-1] for each in psutil.Process(server.pid).children()))
        translator = translator_of(server)
        translator.suspend()
        try:
            stopped = threads.submit(server.stop)
            wait_for(lambda: "Stopping" in server.log)
        finally:
            translator.resume()
        assert reply.result().status_code == 200
        stopped.result()
        assert not translator.is_running() and values(server.start(), "in_hand", NOW) == {"in_hand": 3}


def test_a_query_node_has_the_sender_retry(tmp_path):
    (tmp_path / "bucket").mkdir()
    with Server(tmp_path / "node", "--role", "query", "--object-store", f"file://{tmp_path}/bucket") as node:
        reply = send(node, gauge("astray", point(asDouble=1)))
    assert reply.status_code == 503 and "send them to a writer" in Status.FromString(reply.content).message
