"""Real processes in real time: an agent, two promlake servers, Alertmanager and a webhook."""

import signal
import time
from contextlib import ExitStack

from prometheus_client import CollectorRegistry, Gauge, start_http_server

from promlake.common.durable import read_document
from tests.rules.rig import group, write_rules
from tests.rules.webhook import Webhook
from tests.support.peers import Alertmanager, PrometheusAgent, scrape_config
from tests.support.server import Server
from tests.support.waiting import wait_for

# Over ranges, since on a busy machine a scrape may time out and end its series.
RULES = group(
    {"record": "clock:newest", "expr": "max(last_over_time(clock[5m]))"},
    {
        "alert": "Hot",
        "expr": "last_over_time(temperature[5m]) > 80",
        "for": "1s",
        "annotations": {"is": "{{ $value }} degrees"},
    },
    interval="1s",
    query_offset="0s",
)


def recorded(server, start, end):
    result = server.query(f"clock:newest[{end - start}s]", end)["result"]
    return {moment: float(value) for moment, value in result[0]["values"]}


def has_saved_an_alert(server):
    saved = read_document(server.data_dir / "state" / "rules.json", "rules", 1)
    fired = [alert["fired_at_ms"] for rule in saved["rules"] for alert in rule["alerts"]]
    return any(fired)


def wait_for_evaluation(server, moment):
    wait_for(lambda: server.query(f"timestamp(clock:newest) > {moment}")["result"])


def test_killing_either_of_two_servers_gives_one_notification_and_loses_no_interval(tmp_path):
    registry = CollectorRegistry()
    Gauge("clock", "", registry=registry).set_function(time.time)
    temperature = Gauge("temperature", "", registry=registry)
    temperature.set(90)
    with ExitStack() as stack:
        exporter, _ = start_http_server(0, "127.0.0.1", registry)
        stack.callback(exporter.server_close)
        stack.callback(exporter.shutdown)
        webhook = stack.enter_context(Webhook())
        config = {
            "route": {
                "receiver": "hook",
                "group_by": ["alertname"],
                "group_wait": "0s",
                "group_interval": "1s",
            },
            "receivers": [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}],
        }
        alertmanager = stack.enter_context(Alertmanager(tmp_path / "alertmanager", config=config))
        flags = ["--rules", write_rules(tmp_path / "rules.yml", [RULES]), "--alert-resend-delay", "1s"]
        flags += ["--alertmanager-url", alertmanager.url, "--external-labels", "site=north"]
        first, second = (stack.enter_context(Server(tmp_path / name, *flags)) for name in ("first", "second"))
        targets = {"gpu": [f"127.0.0.1:{exporter.server_port}"]}
        config = scrape_config(targets, [f"{server.url}/api/v1/write" for server in (first, second)])
        stack.enter_context(PrometheusAgent(tmp_path / "agent", config=config))

        wait_for(lambda: webhook.bodies)
        wait_for(lambda: first.query("count_over_time(up[1m]) > 4")["result"])
        wait_for(lambda: has_saved_an_alert(first))
        first.kill()
        start = int(time.time()) + 1
        expiry = alertmanager.get("/api/v2/alerts").json()[0]["endsAt"]
        wait_for(lambda: alertmanager.get("/api/v2/alerts").json()[0]["endsAt"] > expiry)
        wait_for(lambda: second.query(f"clock:newest > {start + 4}")["result"])
        restarted = time.time()
        first.start()
        assert [alert["state"] for alert in first.data("/api/v1/alerts")["alerts"]] == ["firing"]
        end = int(time.time()) + 1
        for server in (first, second):
            wait_for_evaluation(server, end)
        # The server that was down has run each second, and again once the samples of that time had come.
        wait_for(lambda: recorded(first, start, end) == recorded(second, start, end))
        missed = recorded(first, start, end)
        assert len(missed) == end - start
        assert max(value for moment, value in missed.items() if moment < restarted) > start

        second.kill()
        wait_for_evaluation(first, time.time() + 2)
        assert [body["status"] for body in webhook.bodies] == ["firing"]
        temperature.set(20)
        wait_for(lambda: len(webhook.bodies) > 1)
    assert [body["status"] for body in webhook.bodies] == ["firing", "resolved"]
    [alert] = webhook.bodies[0]["alerts"]
    assert alert["labels"] == {
        "alertname": "Hot",
        "job": "gpu",
        "instance": targets["gpu"][0],
        "site": "north",
    }
    assert alert["annotations"] == {"is": "90 degrees"}
    assert alert["generatorURL"].startswith((first.url, second.url))


def test_a_reload_takes_good_rules_and_keeps_the_old_ones_for_bad(tmp_path):
    def names(**params):
        groups = server.get("/api/v1/rules", params).json()["data"]["groups"]
        return [rule["name"] for listed in groups for rule in listed["rules"]]

    path = write_rules(tmp_path / "rules.yml", [group({"record": "old", "expr": "1"})])
    with Server(tmp_path / "data", "--rules", tmp_path / "*.yml", "--enable-admin-api") as server:
        write_rules(path, [group({"alert": "New", "expr": "1", "labels": {"a": "{{ $value | nothing }}"}})])
        refusal = server.post("/-/reload")
        assert not refusal.is_success and "rule 'New': label 'a': unknown function 'nothing'" in refusal.text
        assert names() == ["old"]
        write_rules(tmp_path / "more.yml", [group({"record": "more", "expr": "2"}, name="other")])
        write_rules(path, [group({"record": "new", "expr": "1"})])
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: names() == ["more", "new"])
        assert wait_for(lambda: server.query("more")["result"])[0]["value"][1] == "2"
        # Grafana's spellings without brackets.
        assert names(rule_name="new") == names(rule_group="test") == names(file=str(path)) == ["new"]
