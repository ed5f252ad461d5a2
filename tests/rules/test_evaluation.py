"""Evaluation, reloads and restarts, on a clock that the test moves."""

import math
import sys

import pytest

from promlake.common.errors import RetryLaterError
from promlake.common.units import HOUR_MS, MINUTE_MS, format_time
from tests.rules.rig import START_MS, Rig, group
from tests.rules.webhook import Webhook
from tests.support.remote_write import STALE

HOT = {"alert": "Hot", "expr": "temperature > 80", "for": "2m"}
COPY = {"record": "copy", "expr": "temperature"}


def load(rig, name, minutely_values, **labels):
    samples = [(START_MS + minute * MINUTE_MS, value) for minute, value in enumerate(minutely_values)]
    rig.write([({"__name__": name, **labels}, samples)])


def errors(rig):
    return [rule.state.error for running in rig.manager.groups for rule in running.rules]


def test_the_query_offset_shifts_what_is_read_and_written(tmp_path):
    with Rig(tmp_path, group(COPY, {"record": "clock", "expr": "time()"}, query_offset="2m")) as rig:
        load(rig, "temperature", range(10))
        rig.run(5.5)
        assert rig.values("copy") == [3]
        [(written_ms, value)] = rig.query("clock[10m]")[0].floats[-1:]
        assert written_ms == rig.manager.groups[0].evaluated_ms - 2 * MINUTE_MS == round(value * 1000)


def test_an_alert_is_sent_when_it_fires_again_each_minute_and_when_it_resolves(tmp_path):
    rule = HOT | {"labels": {"region": "own"}, "annotations": {"now": "{{ $value }}"}}
    settings = {"external_labels": {"region": "eu", "site": "a"}, "external_url": "https://lake.example/"}
    with Webhook() as alertmanager:
        with Rig(tmp_path, group(rule), alertmanager_url=[alertmanager.url], **settings) as rig:
            load(rig, "temperature", [90, 91, 92, 93, 94, 95, 20], gpu="0")
            sent = []
            for minutes in [1] * 8 + [15, 1]:
                rig.run(minutes)
                rig.stop()  # Delivers what is queued.
                sent.append(alertmanager.posted_alerts())
                alertmanager.bodies.clear()
                rig.start()
        assert [len(alerts) for alerts in sent[:6]] == [0, 0, 1, 1, 1, 1]
    [first], [second], [resolved] = sent[2], sent[3], sent[7]
    assert first["labels"] == {"alertname": "Hot", "gpu": "0", "region": "own", "site": "a"}
    assert first["generatorURL"] == "https://lake.example/graph?g0.expr=temperature+%3E+80&g0.tab=1"
    assert (first["annotations"], second["annotations"]) == ({"now": "92"}, {"now": "93"})
    assert first["startsAt"] == second["startsAt"] == resolved["startsAt"]
    assert format_time(START_MS + 6 * MINUTE_MS) < resolved["endsAt"] < format_time(START_MS + 7 * MINUTE_MS)
    assert sent[-2] and sent[-1] == []


def test_a_restart_keeps_pending_time_and_ends_series_that_went_meanwhile(tmp_path):
    with Rig(tmp_path, group(HOT, COPY, {"alert": "Odd", "expr": "temperature * NaN"})) as rig:
        load(rig, "temperature", [90] * 10, gpu="0")
        rig.write([({"__name__": "temperature", "gpu": "1"}, [(START_MS, 90), (START_MS + 76_000, STALE)])])
        rig.run(1.5)
        before = rig.alerts()
        assert len(before) == 4 and len(rig.values("copy")) == 2
        rig.stop()
        rig.now_ms += MINUTE_MS
        rig.start()
        assert rig.alerts() == before
        rig.run(0.25)
        assert rig.states() == [("Hot", "firing"), ("Odd", "firing")]
        assert len(rig.values("copy")) == 1 and len(rig.values("ALERTS")) == 2


@pytest.mark.parametrize("fault", ["too old", "damaged", "missing"])
def test_without_saved_state_alerts_are_restored_from_their_series_unless_those_are_too_old(tmp_path, fault):
    with Rig(tmp_path, group(HOT)) as rig:
        load(rig, "temperature", [90] * 130)
        rig.run(3)
        assert rig.states() == [("Hot", "firing")]
        rig.stop()
        if fault == "too old":
            rig.now_ms += 2 * HOUR_MS
        elif fault == "missing":
            (rig.data_dir / "state" / "rules.json").unlink()
        else:
            (rig.data_dir / "state" / "rules.json").write_text("{")
        rig.start()
        rig.run(0.5)
        assert rig.states() == [("Hot", "pending" if fault == "too old" else "firing")]
        assert len(rig.values("ALERTS")) == 1


def test_a_reload_keeps_edited_and_moved_rules_and_ends_removed_ones(tmp_path):
    gone = {"alert": "Gone", "expr": "temperature"}
    with Webhook() as alertmanager:
        with Rig(tmp_path, group(HOT, gone, COPY), alertmanager_url=[alertmanager.url]) as rig:
            load(rig, "temperature", [90] * 10)
            rig.run(3)
            [active_at] = [
                alert["activeAt"] for alert in rig.alerts() if alert["labels"]["alertname"] == "Hot"
            ]
            rig.reload(group(HOT | {"expr": "temperature > 70"}, name="renamed", interval="20s"))
            rig.run(1)
            assert [(alert["state"], alert["activeAt"]) for alert in rig.alerts()] == [("firing", active_at)]
            assert [series.labels["alertname"] for series in rig.query("copy or ALERTS")] == ["Hot"]
            assert rig.lag_seconds("test") is None
        assert alertmanager.posted_alerts("Gone")[-1]["endsAt"] == format_time(START_MS + 3 * MINUTE_MS)
        assert alertmanager.posted_alerts("Hot")[-1]["endsAt"] > format_time(rig.now_ms)


def test_a_failing_rule_keeps_its_alerts_and_does_not_stop_the_next(tmp_path):
    joined = {"alert": "Joined", "expr": "temperature * on () group_left () info"}
    with Rig(tmp_path, group(joined, COPY)) as rig:
        load(rig, "temperature", range(10))
        load(rig, "info", [1] * 10, version="1")
        load(rig, "info", [STALE, STALE, 1, STALE], version="2")
        rig.run(3)
        assert "duplicate series" in errors(rig)[0]
        assert rig.states() == [("Joined", "firing")] and rig.values("copy") == [2]
        assert rig.metric("promlake_rule_evaluation_failures_total", rule_group="test") == 3
        rig.run(1)
        assert errors(rig) == ["", ""]


def test_alerts_fire_while_the_store_refuses_writes(tmp_path, monkeypatch):
    def refuse(batches):
        raise RetryLaterError("the disk is full")

    with Webhook() as alertmanager:
        with Rig(tmp_path, group(HOT), alertmanager_url=[alertmanager.url]) as rig:
            load(rig, "temperature", [90] * 10)
            monkeypatch.setattr(rig.store, "append", refuse)
            rig.run(3)
            assert errors(rig) == ["the disk is full"]
        assert alertmanager.posted_alerts("Hot")


def test_too_many_alerts_fail_the_rule_with_the_setting_named(tmp_path):
    with Rig(tmp_path, group(HOT), max_alerts_per_rule=2) as rig:
        for gpu in "012":
            load(rig, "temperature", [90], gpu=gpu)
        rig.run(1)
        assert "3 results but max_alerts_per_rule is 2" in errors(rig)[0]


def test_a_recording_rule_keeps_many_series_and_their_exact_values(tmp_path):
    with Rig(tmp_path, group(COPY)) as rig:
        values = [math.nan, -0.0, math.inf, *(number / 7 for number in range(19_997))]
        ends = [(START_MS + MINUTE_MS, STALE)]
        rig.write(
            [
                ({"__name__": "temperature", "gpu": str(gpu)}, [(START_MS, value), *ends[: gpu % 2]])
                for gpu, value in enumerate(values)
            ]
        )
        rig.run(1)
        recorded = {int(series.labels["gpu"]): repr(series.floats[0][1]) for series in rig.query("copy")}
        assert recorded == dict(enumerate(map(repr, values)))
        rig.run(0.5)
        assert rig.values("count(copy)") == [10_000]


def test_a_group_slower_than_its_interval_stays_near_the_present_and_runs_the_rest_later(
    tmp_path, monkeypatch
):
    def slow_append(batches):
        if rig.now_ms < START_MS + 10 * MINUTE_MS:
            lags_ms.append(rig.now_ms - rig.manager.groups[0].next_ms)
            rig.now_ms += 25_000
        return append(batches)

    with Rig(tmp_path, group({"record": "one", "expr": "1"}, interval="10s")) as rig:
        append, lags_ms = rig.store.append, []
        monkeypatch.setattr(rig.store, "append", slow_append)
        rig.manager.run_due()
        assert len(lags_ms) >= 24 and max(lags_ms) < MINUTE_MS
        rig.run(0.5)
        assert rig.values("count_over_time(one[9m])", START_MS + 9 * MINUTE_MS) == [54]
        assert rig.metric("promlake_rule_group_missed_intervals_total", rule_group="test") == 0


def test_groups_that_are_not_due_add_no_work_to_the_turn_of_another(tmp_path):
    def calls_beside(idle_count):
        idle = [
            group({"record": f"idle{n}", "expr": "1"}, name=str(n), interval="1d") for n in range(idle_count)
        ]
        groups, events = [group({"record": "one", "expr": "1"}), *idle], []
        with Rig(tmp_path / str(idle_count), *groups, alert_resend_delay="1h") as rig:
            rig.run(1)
            sys.setprofile(lambda frame, event, argument: events.append(event))
            try:
                rig.run(1)
            finally:
                sys.setprofile(None)
            assert rig.values("count_over_time(one[1m] offset 30s)") == [4]
        return events.count("call")

    assert calls_beside(100) < calls_beside(0) + 100


def test_a_group_shows_its_lag_even_while_nothing_schedules_it(tmp_path):
    with Rig(tmp_path, group(COPY)) as rig:
        rig.run(1)
        assert rig.lag_seconds() == 0
        rig.now_ms = rig.manager.groups[0].next_ms + 7000
        assert rig.lag_seconds() == 7
