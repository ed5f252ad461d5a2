"""Outages, on a clock that the test moves. Each is judged against the same fleet without one."""

from collections import deque
from datetime import datetime

import pytest

from promlake.common.units import MINUTE_MS, SECOND_MS
from tests.rules.rig import START_MS, Rig, group
from tests.rules.webhook import Webhook

SCRAPE_MS = 15 * SECOND_MS
STEP_SECONDS = 5
END_MS = START_MS + 24 * MINUTE_MS
GROUPS = [
    group(
        {"record": "nodes", "expr": "count(up)"},
        {"record": "work:rate", "expr": "sum(rate(work_total[1m]))"},
        {"alert": "NodeDown", "expr": "up == 0", "for": "1m"},
        {"alert": "AllAbsent", "expr": "absent(up)"},
        {"alert": "SmallSenderAbsent", "expr": 'absent_over_time(up{job="small"}[30s]) and on () up'},
        {"alert": "Stalled", "expr": "rate(work_total[1m]) < 0.9 and on () count_over_time(up[2m]) > 7"},
    ),
    # A second group that reads the first one's results, and is due more often.
    group(
        {"alert": "NoRecordedValue", "expr": "absent_over_time(nodes[20s]) and on () up offset 1m"},
        name="dependent",
        interval="10s",
    ),
]


class Sender:
    """Scrapes its nodes into a queue, and sends from that in order, as an agent does."""

    def __init__(self, rig, job, nodes, first_phase_ms=0):
        self.rig, self.job = rig, job
        self.due_ms = {node: rig.now_ms + first_phase_ms + 1300 * n for n, node in enumerate(nodes)}
        self.queue = deque()
        self.is_connected = True
        self.speed = 4  # Seconds of backlog sent in a second.
        self.delay_ms = 0

    def step(self):
        for node in sorted(self.due_ms, key=self.due_ms.get):
            if self.due_ms[node] <= self.rig.now_ms:
                self.queue.append((self.due_ms[node], node))
                self.due_ms[node] += SCRAPE_MS
        if not self.is_connected or not self.queue:
            return
        until_ms = min(
            self.queue[0][0] + self.speed * STEP_SECONDS * SECOND_MS, self.rig.now_ms - self.delay_ms
        )
        series = []
        while self.queue and self.queue[0][0] <= until_ms:
            time_ms, node = self.queue.popleft()
            minutes = (time_ms - START_MS) / MINUTE_MS
            # One node is down throughout, and another for a while in the middle of the outage.
            is_up = node != "broken" and not (node == "flaky" and 6 < minutes < 9)
            labels = {"job": self.job, "instance": f"{node}:9100"}
            series.append(({"__name__": "up"} | labels, [(time_ms, float(is_up))]))
            series.append(({"__name__": "work_total"} | labels, [(time_ms, minutes * 60)]))
        if series:
            self.rig.write(series)


class Fleet:
    def __init__(self, rig):
        self.rig = rig
        self.first = Sender(rig, "first", ["broken", "flaky", "a", "b"])
        self.second = Sender(rig, "second", ["c", "d", "e", "f"], 6000)
        self.small = Sender(rig, "small", ["g"], 13_000)
        self.senders = [self.first, self.second, self.small]

    def step(self):
        for sender in self.senders:
            sender.step()

    def run(self, minutes):
        self.rig.run(minutes, self.step, STEP_SECONDS)

    def connect(self, is_connected):
        for sender in self.senders:
            sender.is_connected = is_connected

    def outcome(self):
        """All that the rules have written by the end."""
        self.run((END_MS - self.rig.now_ms) / MINUTE_MS)
        assert self.rig.lag_seconds() == 0
        written = self.rig.query(
            '{__name__=~"nodes|work:rate|ALERTS.*"}[22m]', END_MS - MINUTE_MS, stored=True
        )
        # Rounded, since the order of a sum follows the order in which series were stored.
        return {
            tuple(sorted(labels.items())): [(t, round(value, 9)) for t, value in points]
            for labels, points, _ in written
        }


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("undisturbed"), *GROUPS) as rig:
        outcome = Fleet(rig).outcome()
    fired = [dict(labels) for labels in outcome if ("alertstate", "firing") in labels]
    assert sorted((labels["alertname"], labels.get("instance")) for labels in fired) == [
        ("NodeDown", "broken:9100"),
        ("NodeDown", "flaky:9100"),
    ]
    return outcome


def ends_ms(alert):
    return datetime.fromisoformat(alert["endsAt"]).timestamp() * 1000


def test_a_cut_path_changes_nothing_though_senders_return_at_their_own_pace(tmp_path, undisturbed):
    with Rig(tmp_path, *GROUPS) as rig:
        fleet = Fleet(rig)
        fleet.run(4)
        fleet.connect(False)
        fleet.run(10)
        assert rig.states() == [("NodeDown", "firing")]
        assert 580 < rig.metric("promlake_sender_lag_seconds") < 620
        assert rig.metric("promlake_sender_lagging_nodes") == 9
        fleet.first.speed, fleet.second.speed, fleet.small.speed = 200, 20, 3
        fleet.first.is_connected = fleet.second.is_connected = True
        fleet.run(1)
        fleet.small.is_connected = True
        assert fleet.outcome() == undisturbed
        assert rig.metric("promlake_rule_group_missed_intervals_total", rule_group="test") == 0


def test_without_the_hold_the_same_outage_fires_falsely(tmp_path):
    with Rig(tmp_path, *GROUPS, rule_max_hold="0") as rig:
        fleet = Fleet(rig)
        fleet.run(2)
        fleet.connect(False)
        fleet.run(6)
        assert rig.states() == [("AllAbsent", "firing"), ("NoRecordedValue", "firing")]


def test_a_crash_of_promlake_changes_nothing_and_no_alert_expires(tmp_path, undisturbed):
    with Webhook() as alertmanager:
        with Rig(tmp_path, *GROUPS, alertmanager_url=[alertmanager.url]) as rig:
            state_file = rig.data_dir / "state" / "rules.json"
            fleet = Fleet(rig)
            fleet.run(3)
            rig.stop()
            older_state = state_file.read_bytes()
            rig.start()
            fleet.run(1)
            rig.stop()
            state_file.write_bytes(older_state)  # A crash loses the newest state.
            sent_before = len(alertmanager.posted_alerts("NodeDown"))
            assert ends_ms(alertmanager.posted_alerts("NodeDown")[-1]) > END_MS
            fleet.connect(False)
            for _ in range(10 * 60 // STEP_SECONDS):
                rig.now_ms += STEP_SECONDS * SECOND_MS
                fleet.step()
            rig.start()
            assert rig.states() == [("NodeDown", "firing")]
            fleet.run(0.5)
            fleet.connect(True)
            assert fleet.outcome() == undisturbed
        sent = alertmanager.posted_alerts("NodeDown")[sent_before:]
    broken = [alert for alert in sent if alert["labels"]["instance"] == "broken:9100"]
    assert broken and all(ends_ms(alert) > END_MS for alert in broken)
    assert len({alert["startsAt"] for alert in broken}) == 1
    # What fired and ended while promlake was away is sent as firing, and then as resolved.
    flaky = [ends_ms(alert) > END_MS for alert in sent if alert not in broken]
    assert flaky[0] and not flaky[-1] and flaky == sorted(flaky, reverse=True)


def test_one_fast_sender_does_not_hide_the_lagging_rest(tmp_path, undisturbed):
    with Rig(tmp_path, *GROUPS) as rig:
        fleet = Fleet(rig)
        fleet.run(4)
        fleet.first.is_connected = fleet.second.is_connected = False
        fleet.run(10)
        fleet.connect(True)
        assert fleet.outcome() == undisturbed


def test_a_real_loss_of_every_sender_alerts_when_the_hold_ends(tmp_path):
    watchdog = {"alert": "Watchdog", "expr": "vector(1)"}
    lag = group({"alert": "Lag", "expr": "absent(promlake_sender_lag_seconds)"}, name="lag")
    groups = [group(*GROUPS[0]["rules"], watchdog), lag]
    with Webhook() as alertmanager:
        with Rig(tmp_path, *groups, alertmanager_url=[alertmanager.url], rule_max_hold="8m") as rig:
            fleet = Fleet(rig)
            fleet.run(2)
            fleet.connect(False)
            fleet.run(7.5)
            assert rig.unsettled_seconds() > 400 and rig.unsettled_seconds("lag") == 0
            # Restarting must not prolong the hold.
            rig.stop()
            assert (
                3 * MINUTE_MS <= ends_ms(alertmanager.posted_alerts("Watchdog")[-1]) - rig.now_ms <= 240_000
            )
            rig.start()
            assert ("AllAbsent", "firing") not in rig.states()
            fleet.run(1)
            assert rig.states() == [("AllAbsent", "firing"), ("Lag", "firing"), ("Watchdog", "firing")]
            assert rig.values(
                'count_over_time(ALERTS{alertname="Watchdog"}[8m])', rig.now_ms - MINUTE_MS
            ) == [32]
        assert ends_ms(alertmanager.posted_alerts("AllAbsent")[-1]) > rig.now_ms


def test_a_backfill_holds_nothing(tmp_path):
    with Rig(tmp_path, *GROUPS) as rig:
        rig.run(0.25)
        for age_ms in range(10 * MINUTE_MS, -1, -SCRAPE_MS):
            rig.now_ms += 10
            rig.write([({"__name__": "up", "instance": "a"}, [(START_MS + SCRAPE_MS - age_ms, 1)])])
        rig.run(5.5)
        assert rig.unsettled_seconds() == 0 and ("AllAbsent", "firing") in rig.states()


def test_a_script_that_writes_for_a_moment_holds_rules_only_briefly(tmp_path):
    with Rig(tmp_path, group({"alert": "Hot", "expr": "temperature > 80", "for": "30s"})) as rig:
        for _ in range(10):
            rig.now_ms += 100
            rig.write([({"__name__": "temperature"}, [(rig.now_ms, 90)])])
        rig.run(1.25)
        assert rig.states() == [("Hot", "firing")]


def test_an_outage_is_noticed_when_relabelling_drops_most_series(tmp_path):
    def scrape():
        names = ["up", *(f"junk_{number}" for number in range(100))]
        rig.write([({"__name__": name}, [(rig.now_ms, 1)]) for name in names])

    drop = [{"action": "drop", "source_labels": ["__name__"], "regex": "junk.*"}]
    rule = {"alert": "Gone", "expr": "absent_over_time(up[1m])"}
    with Rig(tmp_path, group(rule), write_relabel_configs=drop) as rig:
        rig.run(1.5, scrape)
        rig.run(3)
        assert rig.states() == [] and rig.unsettled_seconds() > 120
