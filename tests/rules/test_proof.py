"""A real Prometheus and a real promlake, with the same samples and the same rule file.

The samples lie a few seconds ahead, on whole seconds. Each server evaluates once a second at a phase of
its own, so their results are compared second by second.
"""

import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.rules.webhook import Webhook
from tests.support.peers import Prometheus
from tests.support.remote_write import STALE, Histogram, write
from tests.support.server import Server
from tests.support.waiting import wait_for

RULES = str(Path(__file__).with_name("proof_rules.yml"))
SECONDS = 14
QUERY_OFFSET_SECONDS = 2
RESEND_SECONDS = 50
EXTERNAL_URL = "http://metrics.example/lake"


def samples_from(start):
    def series(name, values, first=0, **labels):
        return {"__name__": name, **labels}, [((start + n) * 1000, v) for n, v in enumerate(values, first)]

    steady = range(-30, 200)
    return [
        series("requests_total", [7 * (n + 100) for n in steady], -30, job="api", instance="a:1"),
        series("requests_total", [(n + 100) ** 2 / 100 for n in steady], -30, job="web", instance="b:1"),
        series("temperature", [40, 81, 82, 83, 84, 86, 60, 99, 99, 99, 99, 99], job="gpu", instance="a:1"),
        series("temperature", [90, 90, 20, math.nan, 90, 90.25, 90, 90, STALE], job="gpu", instance="b:1"),
        series("flag", [1, 0, 1, 0, 0, 0, 0, STALE, STALE, 0, 1, 1], instance="a:1"),
        series("capacity", [2048], rack="r1"),
        series("capacity", [5e6], rack="r2"),
        series("latency", [Histogram(n + 2, 1.5 * n, positive={0: n, 3: 2}) for n in range(6)]),
    ]


def run_both(directory):
    """None if the machine was too busy for the two to be compared."""
    with Webhook() as their_alerts, Webhook() as our_alerts:
        config = {
            "global": {"external_labels": {"site": "north"}},
            "rule_files": [RULES],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [their_alerts.url[7:]]}]}]},
        }
        theirs = Prometheus(
            directory / "prometheus",
            *(
                "--enable-feature=native-histograms",
                f"--web.external-url={EXTERNAL_URL}",
                "--web.route-prefix=/",
            ),
            config=config,
        )
        ours = Server(
            directory / "promlake",
            *("--rules", RULES, "--alertmanager-url", our_alerts.url, "--external-url", EXTERNAL_URL),
            *("--external-labels", "site=north"),
        )
        with ours, theirs:
            wait_for(lambda: theirs.api("alertmanagers", {})["activeAlertmanagers"])
            for server in (theirs, ours):
                write(server.url, [({"__name__": "warm_up"}, [(int(time.time() - 40) * 1000, 1)])])
                wait_for(lambda server=server: has_evaluated(server, 0))
            missed_before = missed_evaluations(theirs)
            start = int(time.time()) + 2
            for server in (theirs, ours):
                write(server.url, samples_from(start))
                # On its own, since Prometheus stores a request's floats before its histograms.
                write(server.url, [({"__name__": "latency"}, [((start + 6) * 1000, STALE)])])
            if time.time() >= start + QUERY_OFFSET_SECONDS:
                return None
            for server in (theirs, ours):
                wait_for(lambda server=server: has_evaluated(server, start + SECONDS))
            if missed_evaluations(theirs) != missed_before:
                return None
            # What is still on its way to either webhook. If it never comes, the comparison says so.
            wait_for(
                lambda: (
                    len(their_alerts.posted_alerts()) == len(our_alerts.posted_alerts())
                    or time.time() > start + SECONDS + 15
                )
            )
            observed = observe(theirs, their_alerts, start), observe(ours, our_alerts, start)
            return observed if time.time() < start + RESEND_SECONDS else None


def missed_evaluations(prometheus):
    lines = prometheus.get("/metrics").text.splitlines()
    counters = [line for line in lines if "iterations_missed_total{" in line]
    assert counters
    return sum(float(line.rpartition(" ")[2]) for line in counters)


def has_evaluated(server, second):
    return data(server, "query", query=f"timestamp(number) >= {second}")["result"]


def data(server, endpoint, **params):
    return server.get(f"/api/v1/{endpoint}", params=params).json()["data"]


FILTERS = [
    {},
    {"type": "alert"},
    {"type": "RECORD"},
    {"type": "other"},
    {"exclude_alerts": "true"},
    {"exclude_alerts": "perhaps"},
    {"rule_name[]": ["Hot", "few"]},
    {"rule_group[]": "limited", "file[]": RULES},
    {"file[]": "another.yml"},
    {"match[]": ['{tier="gold"}', '{site=~"o.*"}']},
    {"match[]": '{host=~".+"}'},
    {"match[]": "{"},
    {"group_limit": 1},
    {"group_limit": 2},
    {"group_limit": 0},
    {"group_next_token": "x"},
    {"group_limit": 1, "group_next_token": "x"},
]


def observe(server, webhook, start):
    written = '{source="group"} or {__name__=~"few|ALERTS.*"}'
    # Just before each next second, when both have evaluated this one.
    history = data(server, "query_range", query=written, start=start + 0.999, end=start + SECONDS, step=1)
    alerts = data(server, "query", query=f"ALERTS[{SECONDS}s]", time=start + SECONDS - 0.001)
    token = data(server, "rules", group_limit=1)["groupNextToken"]
    replies = [server.get("/api/v1/rules", params=params) for params in FILTERS]
    replies.append(server.get("/api/v1/rules", params={"group_limit": 5, "group_next_token": token}))
    return SimpleNamespace(
        history=by_labels(history["result"]),
        alert_seconds={
            key: [int(t) for t, _ in points] for key, points in by_labels(alerts["result"]).items()
        },
        rules=[(reply.status_code, to_the_second(reply.json().get("data"))) for reply in replies],
        alerts=sorted(map(repr, to_the_second(data(server, "alerts")["alerts"]))),
        sent=sorted(repr(to_the_second(alert, start)) for alert in webhook.posted_alerts()),
    )


def by_labels(result):
    """The values are rounded, since `rate` is computed at different phases."""
    return {
        tuple(sorted(series["metric"].items())): [
            (t, f"{float(value):.9g}") for t, value in series.get("values", [])
        ]
        + series.get("histograms", [])
        for series in result
    }


def to_the_second(value, start=None):
    """Without what differs by nature: fractions of a second, timings and tokens."""
    if isinstance(value, list):
        return [to_the_second(item) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {key: to_the_second(item) for key, item in sorted(value.items())}
    for key in plain.keys() & {"evaluationTime", "lastEvaluation", "groupNextToken"}:
        plain[key] = "present"
    for key in plain.keys() & {"activeAt", "keepFiringSince", "startsAt", "endsAt"}:
        plain[key] = plain[key][:19]
    if start is not None and plain["endsAt"] > time.strftime("%FT%T", time.gmtime(start + 200)):
        plain["endsAt"] = "still firing"
    return plain


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    runs = (run_both(tmp_path_factory.mktemp("proof")) for _ in range(8))
    return next(filter(None, runs))


def test_they_record_the_same_values_and_end_the_same_series(both):
    theirs, ours = both
    assert ours.history == theirs.history
    recorded = "job:requests:rate4s job:requests:doubled warm latency:sum number clashing few"
    assert {dict(labels)["__name__"] for labels in ours.history} == {
        *recorded.split(),
        "ALERTS",
        "ALERTS_FOR_STATE",
    }


def test_alerts_are_pending_and_firing_in_the_same_seconds(both):
    theirs, ours = both
    assert ours.alert_seconds == theirs.alert_seconds
    assert len(ours.alert_seconds) >= 9


def test_they_send_the_same_alerts_and_resolutions(both):
    theirs, ours = both
    assert ours.sent == theirs.sent
    assert len(ours.sent) >= 10


def test_they_list_the_same_rules_and_alerts(both):
    theirs, ours = both
    for params, their_reply, our_reply in zip(
        [*FILTERS, "second page"], theirs.rules, ours.rules, strict=True
    ):
        assert our_reply == their_reply, params
    assert ours.alerts == theirs.alerts and len(ours.alerts) >= 3
