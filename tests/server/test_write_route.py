import time

import pytest

from tests.support.raw_http import connect, read_reply
from tests.support.remote_write import Exemplar, Histogram, Series, body, headers, write

MIB = 1 << 20


def written(reply):
    kinds = ("Samples", "Histograms", "Exemplars")
    return [int(reply.headers[f"X-Prometheus-Remote-Write-{kind}-Written"]) for kind in kinds]


@pytest.mark.parametrize("version", [1, 2])
def test_a_write_is_counted_and_visible_at_once(server, version):
    now_ms, name = int(time.time() * 1000), f"written_{version}"
    series = [
        Series({"__name__": name}, [(now_ms - 1, 1.0), (now_ms, 2.0)], [Exemplar(now_ms, 1.0, {"id": "a"})]),
        Series({"__name__": name + "_histogram"}, [(now_ms, Histogram(count=1, sum=1.0, positive={0: 1}))]),
    ]
    reply = write(server.url, series, version)
    assert (reply.status_code, reply.content, written(reply)) == (204, b"", [2, 1, 1])
    assert server.query(name)["result"][0]["value"][1] == "2"


def test_a_partial_write_says_what_was_kept(server):
    now_ms = int(time.time() * 1000)
    series = [({"__name__": "kept"}, [(now_ms, 1.0)]), ({"__name__": "early"}, [(now_ms + 86_400_000, 1.0)])]
    reply = write(server.url, series, 2, check=False)
    assert (reply.status_code, written(reply)) == (400, [1, 0, 0])
    assert "early" in reply.text


@pytest.mark.parametrize(
    ("content", "changed_headers", "status", "reason"),
    [
        (b"\xff" * 100, {}, 400, "nappy"),
        (body([]), {"Content-Type": "application/json"}, 415, "application/json"),
        (body([]), {"Content-Encoding": "br"}, 415, "br"),
        (bytes(MIB + 1), {}, 400, "max_write_body_size"),
        ([bytes(MIB // 4)] * 5, {}, 400, "max_write_body_size"),
    ],
    ids=["garbage", "type", "encoding", "oversized", "oversized-chunked"],
)
def test_refusals_are_final_and_carry_counts(server, content, changed_headers, status, reason):
    reply = server.post("/api/v1/write", content=content, headers=headers(2) | changed_headers)
    assert (reply.status_code, written(reply)) == (status, [0, 0, 0])
    assert reason in reply.text


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with connect(server.url) as connection:
        connection.sendall(
            b"POST /api/v1/write HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000000\r\n\r\n"
        )
        assert read_reply(connection)[0] == 400


def test_other_methods_and_vmagents_probe(server):
    assert server.get("/api/v1/write").status_code == 405
    assert server.post("/api/v1/write?get_vm_proto_version=1").text == "1"
