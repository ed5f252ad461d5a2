"""Senders are delayed at random. The same samples, sent on time with no hold, say what is right."""

import random
from dataclasses import dataclass, field

import pytest

from promlake.common.units import MINUTE_MS, SECOND_MS
from tests.rules.rig import START_MS, Rig, group
from tests.rules.webhook import Webhook
from tests.support.remote_write import Series

STEP_MS = SCRAPE_MS = 30 * SECOND_MS
HOLD_MINUTES, CALM_MINUTES, TROUBLED_MINUTES = 8, 2, 10
END_MS = START_MS + (CALM_MINUTES + TROUBLED_MINUTES) * MINUTE_MS

RECORDED = {
    "r:total": "sum(heat)",
    "r:rate": "sum by (rack) (rate(errors_total[2m]))",
    "r:ratio": "r:rate / on (rack) sum by (rack) (rate(work_total[2m]))",
    "r:smooth": "avg_over_time(r:total[2m])",
    "r:change": "heat - heat offset 1m",
    "r:peak": "max_over_time(sum by (rack) (heat)[2m:30s])",
    "r:hottest": "topk(1, heat)",
    "r:firing": 'count(ALERTS{alertname="Lasting", alertstate="firing"})',
}
ALERTS = {
    "Hot": {"expr": "heat > 80"},
    "Lasting": {"expr": "heat > 80", "for": "1m"},
    "Lingering": {"expr": "heat > 80", "for": "30s", "keep_firing_for": "2m"},
    "Idle": {"expr": "rate(work_total[2m]) < 0.5"},
    "Unless": {"expr": "heat > 80 unless on (node) rate(errors_total[2m]) > 0"},
    "Join": {"expr": "(heat > 80) * on (node) group_left rate(work_total[2m]) > 0", "for": "30s"},
    "Jump": {"expr": "r:change > 50"},
    "Absent": {"expr": 'absent(heat{node="a"})'},
    "Few": {"expr": "count(last_over_time(heat[1m])) < 3"},
    "AnyHot": {"expr": "max(heat) > 80"},
    "Low": {"expr": "r:total < 100"},
    "High": {"expr": "sum(heat) > 200"},
    "Ratio": {"expr": "r:ratio > 0.3", "for": "30s"},
    "Outlier": {"expr": "heat > on () group_left 1.8 * avg(heat)"},
}
GROUPS = [
    group(*({"record": name, "expr": expr} for name, expr in RECORDED.items()), name="r", interval="1m"),
    group(*({"alert": name, **rest} for name, rest in ALERTS.items()), name="a", interval="30s"),
]


@dataclass
class Node:
    """`scrapes` are the time, the time of arrival and each metric's value."""

    labels: dict
    scrapes: list = field(default_factory=list)


def random_node(rng, name):
    node = Node({"node": name, "rack": str(ord(name) % 2)})
    is_hot, errors, work, back_ms = False, 0, 0, 0
    for time_ms in range(START_MS + rng.randrange(SCRAPE_MS), END_MS + 20 * MINUTE_MS, SCRAPE_MS):
        is_troubled = START_MS + CALM_MINUTES * MINUTE_MS < time_ms < END_MS
        is_hot = is_troubled and is_hot != (rng.random() < 0.2)
        errors, work = errors + 20 * (is_hot and rng.random() < 0.5), work + 30
        if is_troubled and time_ms > back_ms and rng.random() < 0.1:
            back_ms = min(time_ms + rng.randrange((HOLD_MINUTES - 1) * MINUTE_MS), END_MS)
        values = {
            "heat": (90 if is_hot else 20) + ord(name) / 128,
            "errors_total": errors,
            "work_total": work,
        }
        node.scrapes.append((time_ms, max(time_ms, back_ms), values))
    return node


def play(directory, nodes, restart_ms=None, is_delayed=True):
    """What the rules stored, and the alerts that were sent as firing."""

    def send():
        series = []
        for node, queue in zip(nodes, queues, strict=True):
            while queue and queue[0][is_delayed] <= rig.now_ms:
                time_ms, _, values = queue.pop(0)
                series += [
                    Series({"__name__": name} | node.labels, [(time_ms, value)])
                    for name, value in values.items()
                ]
        if series:
            rig.write(series)
        if rig.now_ms == restart_ms:
            rig.stop()
            rig.start()

    queues = [node.scrapes[:] for node in nodes]
    hold = f"{HOLD_MINUTES}m" if is_delayed else "0"
    with Webhook() as alertmanager:
        with Rig(directory, *GROUPS, rule_max_hold=hold, alertmanager_url=[alertmanager.url]) as rig:
            rig.run(CALM_MINUTES + TROUBLED_MINUTES + 3, send, STEP_MS // SECOND_MS)
            written = rig.query('{__name__=~"r:.*|ALERTS.*"}[1h]', END_MS + MINUTE_MS, stored=True)
        sent = {str(sorted(alert["labels"].items())) for alert in alertmanager.posted_alerts()}
    stored = {
        (str(sorted(labels.items())), time_ms - START_MS, round(value, 9))
        for labels, points, _ in written
        for time_ms, value in points
    }
    return stored, sent


@pytest.mark.parametrize("seed", range(2))
def test_delays_change_neither_what_is_stored_nor_which_alerts_are_sent(tmp_path, seed):
    rng = random.Random(seed)
    nodes = [random_node(rng, name) for name in "abcd"]
    restart_ms = END_MS - rng.randrange(12) * STEP_MS if seed % 2 else None
    right_stored, right_sent = play(tmp_path / "prompt", nodes, is_delayed=False)
    stored, sent = play(tmp_path / "delayed", nodes, restart_ms)
    assert len(right_stored) > 200 and len(right_sent) > 5
    assert sorted(stored ^ right_stored) == []
    assert sorted(sent ^ right_sent) == []
