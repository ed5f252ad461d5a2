"""Writes by clients with a selector, or with a limit of their own."""

import random
import time

import numpy as np
import pytest

from promlake.ingest.teams.active import ClientSeries
from tests.support.remote_write import (
    STALE,
    Exemplar,
    Histogram,
    Metadata,
    Series,
    body,
    compress,
    headers,
    request,
)
from tests.support.server import Server

CLIENTS = """\
clients:
  - {name: root, token: root, scopes: [read, write, admin]}
  - {name: vision, token: vision, scopes: [read, write], selector: ['{namespace="vision"}', '{lab=~"v.+"}']}
  - {name: speech, token: speech, scopes: [write], selector: '{namespace="speech"}'}
  - {name: small, token: small, scopes: [read, write], selector: '{namespace="small"}', max_active_series: 3}
"""
RELABELLING = """\
write_relabel_configs:
  - {source_labels: [moved_to], regex: (.+), target_label: namespace}
  - {source_labels: [__name__], regex: unwanted, action: drop}
"""
NOW_MS = int(time.time() - 60) * 1000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (folder / "auth.yaml").write_text(CLIENTS)
    (folder / "settings.yaml").write_text(RELABELLING)
    flags = ("--auth-file", folder / "auth.yaml", "--config", folder / "settings.yaml")
    flags += ("--lookback-delta", "2h")  # NOW_MS is when the tests were collected.
    with Server(folder / "data", *flags, headers=as_client("root")) as running:
        yield running


def as_client(name):
    return {"Authorization": f"Bearer {name}"}


def send(server, client, *series, version=1, content=None, **params):
    sent = {"content": content or body(series, version), "headers": headers(version) | as_client(client)}
    return server.post("/api/v1/write", params=params, **sent)


def one(name, value=1.0, at_ms=NOW_MS, metadata=None, **labels):
    return Series({"__name__": name, **labels}, [(at_ms, value)], metadata=metadata)


def stored(server, name, label="case"):
    return server.data(f"/api/v1/label/{label}/values", {"match[]": name})


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("v1", {}),
        ("v2", {"version": 2}),
        ("imported", {"fill_from": NOW_MS - 1000, "fill_to": NOW_MS + 1000}),
    ],
)
def test_only_its_series_are_stored_as_they_are_after_relabelling(server, name, how):
    series = [
        one(name, case="own", namespace="vision"),
        one(name, case="second selector", lab="vit"),
        one(name, case="moved in", namespace="speech", moved_to="vision"),
        one("unwanted", namespace="speech"),
        one(name, case="other", namespace="speech"),
        one(name, case="nobody's"),
        one(name, case="moved out", namespace="vision", moved_to="speech"),
        one(name, Histogram(1, 1, positive={0: 1}), case="histogram", namespace="speech"),
        Series({"__name__": name, "case": "exemplar"}, exemplars=[Exemplar(NOW_MS, 1, {"a": "b"})]),
    ]
    for _ in range(2):  # The second time, relabelling is cached.
        reply = send(server, "vision", *series, **how)
        assert reply.status_code == 400 and reply.text.startswith("refused 5: this client may write only")
        assert '{namespace="vision"} or {lab=~"v.+"}' in reply.text
        assert stored(server, name) == ["moved in", "own", "second selector"]


def test_another_teams_series_cannot_be_added_to_or_probed(server):
    assert send(server, "speech", one("taken", 1.0, namespace="speech")).status_code == 204
    replies = [
        send(server, "vision", one(name, value, at_ms, namespace="speech")).text.replace(name, "")
        for name, value, at_ms in [
            ("taken", 1.0, NOW_MS),
            ("taken", 2.0, NOW_MS),
            ("taken", STALE, NOW_MS + 1),
            ("free", 1.0, NOW_MS),
        ]
    ]
    assert len(set(replies)) == 1
    assert server.query("taken")["result"][0]["value"][1] == "1"


def test_otlp_tells_of_the_points_outside_the_selector(server):
    def point(team):
        attributes = [{"key": "namespace", "value": {"stringValue": team}}]
        return {"timeUnixNano": str(NOW_MS * 10**6), "asDouble": 1, "attributes": attributes}

    metric = {"name": "pushed", "gauge": {"dataPoints": [point("vision"), point("speech")]}}
    document = {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]}
    reply = server.post("/api/v1/otlp/v1/metrics", json=document, headers=as_client("vision"))
    assert reply.json()["partialSuccess"]["rejectedDataPoints"] == "1"
    assert stored(server, "pushed", "namespace") == ["vision"]


@pytest.mark.parametrize(
    ("of_resource", "of_point", "params", "status", "partial"),
    [
        ({"namespace": "vision"}, {}, {}, 400, None),  # Only target_info is the team's.
        ({"host": "a"}, {"namespace": "vision"}, {}, 200, "0"),
        ({"host": "a"}, {}, {"extra_label": "namespace=vision"}, 200, None),
    ],
)
def test_target_info_does_not_count_as_a_point(server, of_resource, of_point, params, status, partial):
    def attributes(values):
        return {"attributes": [{"key": key, "value": {"stringValue": text}} for key, text in values.items()]}

    point = {"timeUnixNano": str(NOW_MS * 10**6), "asDouble": 1} | attributes(of_point)
    scope = {"metrics": [{"name": "loss", "gauge": {"dataPoints": [point]}}]}
    group = {"resource": attributes(of_resource | {"service.name": "llm"}), "scopeMetrics": [scope]}
    sent = {"json": {"resourceMetrics": [group]}, "params": params, "headers": as_client("vision")}
    reply = server.post("/api/v1/otlp/v1/metrics", **sent)
    assert reply.status_code == status
    assert reply.json().get("partialSuccess", {}).get("rejectedDataPoints") == partial


def test_extra_label_is_set_before_relabelling_and_the_selector(server):
    series = [one("extra", case="a"), one("", case="nameless"), one("extra", case="b", namespace="speech")]
    reply = send(server, "vision", *series, extra_label=["namespace=vision", "site=x=y"])
    assert reply.text.startswith("refused 1:")
    # The same series, spelt out: it is one in the store only if the fingerprints agree.
    send(server, "vision", one("extra", at_ms=NOW_MS + 1, case="a", namespace="vision", site="x=y"))
    found = server.query('count_over_time(extra{namespace="vision", site="x=y"}[1h])')["result"]
    assert sorted((each["metric"]["case"], each["value"][1]) for each in found) == [("a", "2"), ("b", "1")]
    for label in ("namespace=speech", "moved_to=speech", "namespace="):
        reply = send(server, "vision", one("extra", namespace="vision"), extra_label=label)
        assert "this client may write only" in reply.text


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"extra_label": "site"}, "write it as name=value"),
        ({"extra_label": "__name__=a"}, "cannot set __name__"),
        ({"extra_label": [f"a{number}=b" for number in range(17)]}, "may have 16"),
        ({"extra_filters[]": '{a="b"}'}, "cannot apply extra_filters[]"),
    ],
)
def test_a_write_refuses_the_extras_that_it_cannot_apply(server, params, message):
    reply = send(server, "root", one("never"), **params)
    assert reply.status_code == 400 and message in reply.text and not server.query("never")["result"]


def test_metadata_is_changed_only_by_a_team_that_alone_has_the_metric(server):
    def describe(team, text, name="described", with_series=True):
        message = request([one(name, namespace=team, metadata=Metadata("gauge", text))])
        if not with_series:  # As Prometheus sends it.
            del message.timeseries[:]
        assert send(server, team, content=compress(message.SerializeToString())).status_code == 204
        return server.data("/api/v1/metadata", {"metric": name}).get(name, [{}])[0].get("help")

    assert describe("speech", "too early", with_series=False) is None
    assert describe("speech", "first") == "first"
    assert describe("speech", "second", with_series=False) == "second"
    assert describe("vision", "not theirs", with_series=False) == "second"
    assert describe("vision", "shared now") == "second"
    assert describe("speech", "third") == "second"
    assert describe("root", "shared now") == "shared now"
    send(server, "vision", one("later", namespace="vision"))
    assert describe("vision", "apart", "later", with_series=False) == "apart"


def test_its_limit_keeps_out_new_series_also_after_a_restart(server):
    def send_cases(cases, value=1.0):
        at_ms = time.time_ns() // 10**6
        return send(
            server, "small", *(one("limited", value, at_ms, namespace="small", case=c) for c in cases)
        )

    send(server, "root", one("from_agents", namespace="small"))
    assert send(server, "small", one("outside")).status_code == 400
    reply = send_cases("aabcde")
    assert reply.status_code == 400 and "refused 2" in reply.text and "max_active_series (3)" in reply.text
    server.stop()
    server.start()
    assert "refused 1" in send_cases("fabc").text
    assert send_cases("a", STALE).status_code == send_cases("gbc").status_code == 204
    assert stored(server, "limited") == ["a", "b", "c", "g"]
    use = {"setting": "max_active_series", "limit": 3, "label": "client", "value": "small", "series": 3}
    assert use in server.data("/api/v1/status/limits")
    for client, expected in (("small", [use]), ("vision", [])):
        assert server.get("/api/v1/status/limits", headers=as_client(client)).json()["data"] == expected


def test_the_table_of_active_series_agrees_with_a_dict(tmp_path):
    chance, table, model = random.Random(1), ClientSeries(tmp_path / "absent"), {}
    for now_ms in range(500):
        keys, limit = [chance.randrange(-20, 20) for _ in range(chance.randrange(8))], chance.randrange(5, 15)
        model = {key: until_ms for key, until_ms in model.items() if until_ms > now_ms}
        for key in keys:
            if key in model or len(model) < limit:
                model[key] = now_ms + 6
        fits = table.admit("a", np.array(keys, np.int64), np.full(len(keys), now_ms + 6), limit, now_ms)
        assert fits.tolist() == [key in model for key in keys]
        assert table.count("a", now_ms) == len(model)
