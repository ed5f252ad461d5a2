"""Some nodes are late or dead while the others go on, on a clock that the test moves."""

import gc
import json
import weakref
from datetime import datetime

import pytest

from promlake.common.durable import write_document
from promlake.common.errors import RetryLaterError
from promlake.common.units import MINUTE_MS, SECOND_MS
from promlake.rules.evaluator import Evaluator
from tests.rules.rig import START_MS, Rig, group
from tests.rules.webhook import Webhook
from tests.support.remote_write import Histogram, Series
from tests.support.waiting import wait_for

HOT = {"alert": "Hot", "expr": "temperature > 80"}
TOTAL = {"record": "total", "expr": "sum(temperature)"}


class Nodes:
    """Each has a sender of its own, and is scraped at each step. A `silent` one keeps its samples queued."""

    def __init__(self, rig, names="abcd"):
        self.rig = rig
        self.temperatures = dict.fromkeys(names, 20)
        self.queues = {name: [] for name in names}
        self.silent = ""

    def run(self, minutes, silent="", **temperatures):
        self.silent = silent
        self.temperatures |= temperatures
        self.rig.run(minutes, self.step)

    def step(self):
        series = []
        for name, queue in self.queues.items():
            queue.append((self.rig.now_ms, self.temperatures[name]))
            if name not in self.silent:
                series.append(({"__name__": "temperature", "node": name}, queue[:]))
                queue.clear()
        if series:
            self.rig.write(series)


def firing(rig):
    return sorted(
        alert["labels"]["alertname"] + alert["labels"].get("node", "")
        for alert in rig.alerts()
        if alert["state"] == "firing"
    )


def stored(rig, selector):
    return [value for series in rig.query(f"{selector}[1h]", stored=True) for _, value in series.floats]


def reads(rig):
    families = (family for family in rig.registry.collect() if family.name == "promlake_reads")
    return sum(each.value for family in families for each in family.samples if each.name.endswith("total"))


def is_firing(posted, rig):
    return datetime.fromisoformat(posted["endsAt"]).timestamp() * 1000 > rig.now_ms


def test_what_is_true_without_the_silent_nodes_fires_and_resolves_on_time(tmp_path, caplog):
    prompt = {
        "Filter": "temperature > 80",
        "Max": "max(temperature) > 80",
        "Sum": "sum(temperature) > 100",
        "Average": "avg(temperature) > 30",
        "ByNode": "avg by (node) (avg_over_time(temperature[20s])) > 80",
        "Join": "temperature > 80 and on (node) temperature",
        "Recorded": "hottest > 80",
        "Chained": "max_over_time(doubled[20s]) > 160",
    }
    recordings = [
        {"record": "hottest", "expr": "max(temperature)"},
        {"record": "doubled", "expr": "hottest * 2"},
    ]
    alerts = [{"alert": name, "expr": expr, "for": "15s"} for name, expr in prompt.items()]
    with Rig(tmp_path, group(*recordings, name="records"), group(*alerts)) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5)
        nodes.run(1, silent="ab")
        nodes.run(1.25, silent="ab", c=99)
        assert {alert["labels"]["alertname"] for alert in rig.alerts() if alert["state"] == "firing"} == {
            *prompt
        }
        nodes.run(1.25, silent="ab", c=20)
        assert rig.alerts() == []
    assert "overdue from node='" in caplog.text and "node='c'" not in caplog.text


def test_nothing_fires_or_resolves_only_because_one_small_sender_is_late(tmp_path):
    patient = {
        "Absent": 'absent_over_time(temperature{node="a"}[30s])',
        "Low": "sum(last_over_time(temperature[30s])) < 100",
        "Few": "count(temperature) < 4",
        "Unless": "temperature offset 1m unless last_over_time(temperature[30s])",
        "LowRecorded": "avg_over_time(fresh[30s]) < 100",
        "AbsentRecorded": 'absent(copy{node="a"})',
        "Old": "time() - timestamp(temperature) > 60",
    }
    rules = [
        {"record": "fresh", "expr": "sum(last_over_time(temperature[30s]))"},
        {"record": "copy", "expr": "temperature"},
        HOT,
        {"alert": "HotCopy", "expr": "copy > 80"},
        *({"alert": name, "expr": expr} for name, expr in patient.items()),
    ]
    with Rig(tmp_path, group(*rules, interval="30s"), rule_max_hold="7m") as rig:
        nodes = Nodes(rig)
        nodes.run(2, a=90)
        for _ in range(13):
            nodes.run(0.5, silent="a")
            assert firing(rig) == ["HotCopya", "Hota"]
        nodes.run(1.5, silent="a")
        assert {"Absenta", "AbsentRecordeda", "Few", "Low", "LowRecorded"} == set(firing(rig))
        assert rig.unsettled_seconds() == 0


def test_one_bad_sample_before_a_delay_does_not_count_as_lasting(tmp_path):
    with Rig(tmp_path, group(HOT | {"for": "1m"})) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5)
        nodes.run(0.25, a=90)
        nodes.run(2, silent="a", a=20)
        assert rig.states() == [("Hot", "pending")]
        nodes.run(0.5)
        assert rig.states() == [] and stored(rig, 'ALERTS{alertstate="firing"}') == []


def test_a_late_node_is_in_the_recorded_sum_and_the_others_are_stored_at_once(tmp_path):
    rules = [TOTAL, {"record": "copy", "expr": "temperature"}, {"record": "half", "expr": "total / 2"}]
    with Rig(tmp_path, group(*rules)) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5)
        nodes.run(6, silent="a", a=30)
        assert rig.values("total") == [60] and rig.values("half") == [30]
        assert len(stored(rig, 'copy{node="b"}')) > len(stored(rig, "total")) + 20
        nodes.run(0.5)
        [total] = rig.query("total[1h]", stored=True)
        assert len(total.floats) == len(stored(rig, 'copy{node="b"}')) == len(stored(rig, 'copy{node="a"}'))
        assert all(rig.values("sum(temperature)", time_ms) == [value] for time_ms, value in total.floats)
        assert [2 * value for value in stored(rig, "half")] == stored(rig, "total")


def test_provisional_histograms_are_served_and_then_stored(tmp_path):
    def scrape():
        for node, queue in queues.items():
            queue.append((rig.now_ms, Histogram(2, 3, positive={1: 2})))
            if node not in silent:
                rig.write([Series({"__name__": "latency", "node": node}, queue[:])])
                queue.clear()

    rules = [{"record": "all", "expr": "sum(latency)"}, {"alert": "Few", "expr": "histogram_count(all) < 4"}]
    with Rig(tmp_path, group(*rules, interval="1m")) as rig:
        queues, silent = {"a": [], "b": []}, ""
        rig.run(2, scrape)
        silent = "a"
        rig.run(7, scrape)
        assert rig.values("histogram_count(all)") == [2] and rig.states() == []
        silent = ""
        rig.run(0.5, scrape)
        assert {point["count"] for _, point in rig.query("all[1h]", stored=True)[0].histograms} == {4}


def test_an_alert_in_late_samples_is_sent_as_firing_though_another_node_is_dead(tmp_path):
    with Webhook() as alertmanager, Rig(tmp_path, group(HOT), alertmanager_url=[alertmanager.url]) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5)
        nodes.run(0.5, silent="ab")
        nodes.run(0.5, silent="ab", b=90)
        nodes.run(1, silent="ab", b=20)
        nodes.run(0.5, silent="a")
        assert all(is_firing(posted, rig) for posted in wait_for(alertmanager.posted_alerts))
        nodes.run(1, silent="a")
        wait_for(lambda: not is_firing(alertmanager.posted_alerts()[-1], rig))
        sent = len(alertmanager.posted_alerts())
        nodes.run(0.5)  # The same intervals run once more.
        rig.stop()
        assert not any(is_firing(posted, rig) for posted in alertmanager.posted_alerts()[sent:])
        rig.start()


def test_an_alert_that_ends_while_alertmanager_is_away_still_reaches_it_as_firing(tmp_path):
    with Webhook() as alertmanager, Rig(tmp_path, group(HOT), alertmanager_url=[alertmanager.url]) as rig:
        alertmanager.status = 503
        nodes = Nodes(rig)
        nodes.run(0.75, a=90)
        wait_for(lambda: len(alertmanager.requests) > 1)
        nodes.run(2, a=20)
        alertmanager.status = 200
        assert is_firing(wait_for(alertmanager.posted_alerts)[0], rig)


def test_an_alert_that_has_fired_for_a_while_also_waits_for_alertmanager_to_resolve(tmp_path):
    with Webhook() as alertmanager, Rig(tmp_path, group(HOT), alertmanager_url=[alertmanager.url]) as rig:
        nodes = Nodes(rig)
        nodes.run(1, a=90)
        wait_for(alertmanager.posted_alerts)
        alertmanager.status = 503
        nodes.run(1, a=20)
        alertmanager.status = 200
        wait_for(lambda: not is_firing(alertmanager.posted_alerts()[-1], rig))


def test_a_full_disk_leaves_no_hole_and_stops_no_alert(tmp_path, monkeypatch):
    def refuse(batches):
        raise RetryLaterError("the disk is full")

    rules = [
        {"record": "clock", "expr": "time()"},
        {"alert": "Later", "expr": f"clock > {START_MS / 1000 + 5}"},
    ]
    with Rig(tmp_path, group(*rules, interval="1s", query_offset="0s")) as rig:
        rig.run(0.05, step_seconds=1)
        with monkeypatch.context() as patch:
            patch.setattr(rig.store, "append", refuse)
            rig.run(8 / 60, step_seconds=1)
            assert firing(rig) == ["Later"]
        rig.run(0.05, step_seconds=1)
        values = stored(rig, "clock")
        assert len(values) == 15 and values[-1] - values[0] == pytest.approx(14)
        assert [rule.state.error for rule in rig.manager.groups[0].rules] == ["", ""]


def test_sparse_series_and_a_burst_of_new_ones_hold_nothing(tmp_path):
    def step():
        nodes.step()
        if rig.now_ms % (6 * MINUTE_MS) == 0:
            rig.write([({"__name__": "temperature", "node": "sparse"}, [(rig.now_ms, 1)])])

    with Rig(tmp_path, group(TOTAL, interval="1m")) as rig:
        nodes = Nodes(rig)
        nodes.run(2)
        rig.reload(group(TOTAL, HOT, interval="1m"))
        rig.write([({"__name__": "temperature", "node": f"n{n}"}, [(rig.now_ms, 0)]) for n in range(2000)])
        for _ in range(26):
            rig.run(1, step)
            assert rig.unsettled_seconds() == rig.metric("promlake_sender_lag_seconds") == 0


def test_damage_is_shown_on_the_rules_and_nothing_partial_is_recorded(tmp_path):
    with Rig(tmp_path, group(TOTAL, HOT)) as rig:
        nodes = Nodes(rig)
        nodes.run(1)
        rig.store.flush()
        rig.stop()
        for path in (rig.data_dir / "samples").rglob("*.parquet"):
            path.write_bytes(bytes(path.stat().st_size))
        rig.start()
        damaged_ms = rig.now_ms
        nodes.run(1, a=90)
        assert all("may be incomplete" in rule.state.error for rule in rig.manager.groups[0].rules)
        assert firing(rig) == ["Hota"]
        assert rig.query(f"total[{(rig.now_ms - damaged_ms) // SECOND_MS}s]", stored=True) == []


def test_a_new_server_fills_what_the_old_one_left_unsettled_and_keeps_namesakes_apart(tmp_path):
    twins = [{"alert": "Hot", "expr": f'temperature{{node="{node}"}} > 80', "for": "1m"} for node in "bc"]
    with Rig(tmp_path, group(TOTAL, *twins)) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5, b=90)
        nodes.run(2, silent="a")
        rig.stop()
        (rig.data_dir / "state" / "rules.json").unlink()
        rig.start()
        nodes.run(0.5)
        assert firing(rig) == ["Hotb"]
        times_ms = [time_ms for time_ms, _ in rig.query("total[1h]", stored=True)[0].floats]
        assert times_ms == list(range(times_ms[0], rig.now_ms - 15 * SECOND_MS, 15 * SECOND_MS))
        assert rig.values('count_over_time(ALERTS{alertstate="pending"}[2m])') == []


FORMAT_1_RULE = """{"identity": {"is_alert": true, "name": "Hot", "labels": [], "group": "test",
"query": "temperature > 80"}, "evaluated_ms": %(at)d, "alerts": [{"labels": {"alertname": "Hot", "node": "a"},
"annotations": {}, "value": "90.0", "active_at_ms": %(since)d, "fired_at_ms": %(at)d,
"keep_firing_since_ms": null, "resolved_at_ms": null, "sent_at_ms": %(at)d}]}"""


def test_state_that_the_first_release_saved_restores_its_alerts(tmp_path):
    rig = Rig(tmp_path, group(HOT | {"for": "30m"}))
    with rig:
        Nodes(rig).run(1, a=90)
    rule = json.loads(FORMAT_1_RULE % {"at": rig.now_ms, "since": rig.now_ms - 30 * MINUTE_MS})
    senders = {"answer_ms": rig.now_ms, "slots": [], "keys": [], "rows": []}
    body = {"saved_at_ms": rig.now_ms, "rules": [rule], "senders": senders}
    write_document(rig.data_dir / "state" / "rules.json", "rules", 1, body)
    with rig:
        Nodes(rig).run(0.5, a=90)
        assert firing(rig) == ["Hota"]


def test_alerting_rules_without_an_alertmanager_are_warned_of(tmp_path, caplog):
    with Rig(tmp_path, group(TOTAL)) as rig:
        assert "alertmanager_url" not in caplog.text
        rig.reload(group(HOT))
        assert "no alertmanager_url" in caplog.text


def test_series_that_begin_while_their_node_is_late_are_recorded_and_alerted_on(tmp_path):
    def step():
        nodes.step()
        rig.write([({"__name__": "temperature", "node": "b", "pod": "job"}, [(rig.now_ms, 1)])])
        if is_faulty:
            queued.append((rig.now_ms, 79))
        if queued and not nodes.silent:
            rig.write(
                [({"__name__": name, "node": "a", "pod": "job"}, queued) for name in ("xid", "temperature")]
            )
            queued.clear()

    rules = [
        {"record": "copy", "expr": "temperature"},
        {
            "record": "by_pod",
            "expr": "sum by (pod) (temperature)",
        },
        {"alert": "Xid", "expr": "last_over_time(xid[20s])"},
    ]
    with Webhook() as alertmanager, Rig(tmp_path, group(*rules), alertmanager_url=[alertmanager.url]) as rig:
        nodes, queued, is_faulty = Nodes(rig, "ab"), [], False
        rig.run(1.5, step)
        nodes.silent = "a"
        for is_faulty in (False, True, False):  # noqa: B007
            rig.run(0.75, step)
        nodes.silent = ""
        rig.run(0.5, step)
        [totals] = rig.query('by_pod{pod="job"}[1h]', stored=True)
        right = [rig.values('sum(temperature{pod="job"})', time_ms)[0] for time_ms, _ in totals.floats]
        assert [value for _, value in totals.floats] == right
        assert len(stored(rig, 'copy{node="a", pod="job"}')) == right.count(80) > 4
        assert is_firing(wait_for(lambda: alertmanager.posted_alerts("Xid"))[0], rig)


def test_pods_that_end_without_stale_markers_do_not_multiply_the_work(tmp_path):
    def step():
        number = (rig.now_ms - START_MS) // (15 * SECOND_MS)
        pods = range(number, number + 6)
        rig.write([({"__name__": "temperature", "pod": f"p{pod}"}, [(rig.now_ms, 1)]) for pod in pods])

    with Rig(tmp_path, group(TOTAL), rule_max_hold="5m") as rig:
        rig.run(8, step)
        before = reads(rig)
        rig.run(2, step)
        assert 8 <= reads(rig) - before <= 8 * 5
        assert 240 < rig.unsettled_seconds() <= 330
        assert len(stored(rig, "total")) >= 18


def test_senders_that_lag_for_good_do_not_multiply_the_work_or_silence_an_alert(tmp_path, monkeypatch):
    def step():
        """Node n is scraped n steps into each interval, and falls 3 minutes behind. Node 0 dies."""
        elapsed_ms = rig.now_ms - START_MS
        lag_ms = min(max(elapsed_ms - 2 * MINUTE_MS, 0), 3 * MINUTE_MS)
        node = elapsed_ms // (5 * SECOND_MS) % 6
        if (not lag_ms or lag_ms == 3 * MINUTE_MS) and (node or not lag_ms):
            value = 90 if node == 3 and lag_ms else 20
            labels = {"__name__": "temperature", "node": f"gpu[{node}].a"}
            rig.write([(labels, [(rig.now_ms - lag_ms, value)])])

    with Rig(tmp_path, group(HOT | {"for": "1m"}, interval="30s")) as rig:
        rig.run(6, step, step_seconds=5)
        runs, evaluate = [], Evaluator.evaluate
        monkeypatch.setattr(Evaluator, "evaluate", lambda *given: runs.append(1) or evaluate(*given))
        rig.run(2, step, step_seconds=5)
        assert 4 < len(runs) <= 4 * 4
        assert firing(rig) == ["Hotgpu[3].a"]


@pytest.mark.parametrize("expr", ["temperature > 80", "max(temperature) > 80"])
def test_a_dip_in_late_samples_restarts_for_though_other_nodes_are_dead(tmp_path, expr):
    with Rig(tmp_path, group({"alert": "Hot", "expr": expr, "for": "1m"})) as rig:
        nodes = Nodes(rig)
        nodes.run(1.5)
        nodes.run(0.5, a=90)
        nodes.run(1.5, silent="abcd", a=20)
        nodes.run(0.5, silent="abcd", a=90)
        for _ in range(2):
            nodes.run(0.25, silent="bcd")
            assert rig.states() == [("Hot", "pending")]
        nodes.run(0.75, silent="bcd")
        assert rig.states() == [("Hot", "firing")]


def test_an_alert_of_a_lagging_node_does_not_wait_for_dead_ones(tmp_path):
    def lag(minutes, temperature):
        def step():
            queue.append((rig.now_ms, temperature))
            if len(queue) > 4:
                rig.write([({"__name__": "temperature", "node": "a"}, [queue.pop(0)])])

        rig.run(minutes, step)

    with Rig(tmp_path, group(HOT | {"for": "1m"})) as rig:
        Nodes(rig).run(1.5)
        queue = []
        lag(6, 20)
        lag(2.75, 90)
        assert firing(rig) == ["Hota"]


def test_a_recording_rule_over_a_removed_file_stores_nothing_and_says_why(tmp_path):
    with Rig(tmp_path) as rig:
        Nodes(rig).run(1)
        rig.store.flush()
        rig.stop()
        [path] = (rig.data_dir / "samples").rglob("*.parquet")
        path.unlink()
        rig.now_ms += 120 * MINUTE_MS
        rig.start()
        rig.reload(group({"record": "samples", "expr": "sum(count_over_time(temperature[1d]))"}))
        Nodes(rig).run(1)
        [rule] = rig.manager.groups[0].rules
        assert rule.state.health == "err" and "may be incomplete" in rule.state.error
        assert stored(rig, "samples") == []


@pytest.mark.parametrize("expr", ["temperature > 80", "temperature + on () temperature"])
def test_no_evaluation_keeps_a_flushed_head_until_garbage_is_collected(tmp_path, expr):
    with Rig(tmp_path, group(TOTAL, {"alert": "Any", "expr": expr})) as rig:
        nodes = Nodes(rig)
        gc.disable()
        try:
            nodes.run(1)
            nodes.run(2, silent="a")
            rows = [weakref.ref(head.rows) for _, head in rig.store.components.writer.heads()]
            rig.store.flush()
            assert [row() is None for row in rows] == [True]
        finally:
            gc.enable()


def test_a_silent_node_costs_the_rules_of_other_nodes_little_memory(tmp_path):
    rules = [{"record": f"plus{n}", "expr": f'temperature{{node="a"}} + {n}'} for n in range(10)]
    with Rig(tmp_path, group(TOTAL, name="all"), group(*rules)) as rig:
        nodes = Nodes(rig)
        nodes.run(2)
        for degrees in range(4):
            nodes.run(1, silent="d", a=degrees)
        intervals = [each for rule in rig.manager.groups[1].rules for each in rule.state.open]
        assert len(intervals) >= 12 * len(rules)
        assert len({id(each.outcome) for each in intervals}) <= 2 * len(rules)
        nodes.run(1)
        assert rig.unsettled_seconds() == 0
        (stored,) = rig.query("plus1[10m]", stored=True)
        assert [value for _, value in stored.floats if value < 4] == [1] * 4 + [2] * 4 + [3] * 4
