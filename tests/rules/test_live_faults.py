"""Dead nodes, a dead writer and a new query pod, with real servers and a real Alertmanager."""

import os
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from promlake.common.units import now_ms
from tests.rules.rig import group, write_rules
from tests.rules.webhook import Webhook
from tests.storage.bucket.support import Cluster
from tests.storage.conftest import disk_of_size  # noqa: F401
from tests.support.peers import Alertmanager
from tests.support.remote_write import write
from tests.support.server import Server
from tests.support.waiting import wait_for

QUICK = {"interval": "1s", "query_offset": "2s"}
HOT = {"alert": "Hot", "expr": "temperature > 80"}
TOTAL = {"record": "nodes", "expr": "count(last_over_time(temperature[3s]))"}
FEW = {"alert": "Few", "expr": "nodes < 2"}


class Agent(threading.Thread):
    """Scrapes each second, and keeps what it cannot send, as for its `silent` nodes."""

    def __init__(self, server, nodes):
        super().__init__(daemon=True)
        self.server, self.silent, self.extra = server, "", list
        self.temperatures = dict.fromkeys(nodes, 20)
        self._stopping = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def run(self):
        queues = {node: [] for node in self.temperatures}
        scraped_ms = now_ms() - 20_000
        while not self._stopping.wait(0.25):
            while scraped_ms + 1000 <= now_ms():
                scraped_ms += 1000
                for node, queue in queues.items():
                    queue.append((scraped_ms, self.temperatures[node]))
            sent = {node: queue for node, queue in queues.items() if queue and node not in self.silent}
            series = [({"__name__": "temperature", "node": node}, queue) for node, queue in sent.items()]
            with suppress(httpx.HTTPError):
                if series and write(self.server.url, series + self.extra(), check=False).is_success:
                    queues |= {node: [] for node in sent}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def webhook(stack):
    return stack.enter_context(Webhook())


@pytest.fixture
def alerting_flags(tmp_path, stack, webhook):
    config = {
        "route": {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}],
    }
    alertmanager = stack.enter_context(Alertmanager(tmp_path / "alertmanager", config=config))
    return ["--alertmanager-url", alertmanager.url, "--alert-resend-delay", "3s"]


def notified(webhook, status):
    labels = [body["commonLabels"] for body in webhook.bodies if body["status"] == status]
    return sorted({each["alertname"] + each.get("node", "") for each in labels})


def wait_until_sent(agent, server):
    """And until rules have seen it, so that they know its nodes."""
    wait_for(lambda: server.query(f"count(temperature{{node=~'{'|'.join(agent.temperatures)}'}})")["result"])
    moment = now_ms() / 1000 + 3
    wait_for(lambda: server.query(f"timestamp(nodes) > {moment}")["result"])


def counts_since(server, start_ms, end_ms):
    found = server.query(f"nodes[{end_ms - start_ms}ms]", end_ms / 1000)["result"]
    return [value for series in found for _, value in series["values"]]


def test_silent_nodes_delay_no_alert_and_are_in_the_recorded_count_once_they_deliver(
    tmp_path, stack, webhook, alerting_flags
):
    rules = write_rules(tmp_path / "rules.yml", [group(TOTAL, HOT, FEW | {"expr": "nodes < 10"}, **QUICK)])
    server = stack.enter_context(Server(tmp_path / "data", "--rules", rules, *alerting_flags))
    agent = stack.enter_context(Agent(server, "abcdefghij"))
    wait_until_sent(agent, server)
    start_ms = now_ms()
    agent.silent = "ab"
    wait_for(lambda: [each["value"][1] for each in server.query("nodes")["result"]] == ["8"])
    assert "provisional" in server.get("/api/v1/query", {"query": "nodes"}).json()["infos"][0]
    agent.temperatures |= {"a": 90, "c": 90}
    wait_for(lambda: notified(webhook, "firing") == ["Hotc"])
    agent.temperatures |= {"a": 20, "c": 20}
    wait_for(lambda: notified(webhook, "resolved") == ["Hotc"])
    end_ms = start_ms + (now_ms() - start_ms) // 1000 * 1000
    agent.silent = ""
    wait_for(lambda: notified(webhook, "resolved") == ["Hota", "Hotc"])
    assert notified(webhook, "firing") == ["Hota", "Hotc"]
    wait_for(lambda: counts_since(server, start_ms, end_ms) == ["10"] * ((end_ms - start_ms) // 1000))


def test_a_dead_writer_keeps_its_alerts_and_a_new_query_pod_takes_them_over(
    tmp_path, stack, webhook, alerting_flags
):
    def own_metrics():
        lines = node.get("/metrics").text.splitlines()
        return [
            (
                {"__name__": "promlake_writer_up", "writer": line.split('"')[1]},
                [(now_ms(), float(line.split()[1]))],
            )
            for line in lines
            if line.startswith("promlake_writer_up{")
        ]

    down = {"alert": "WriterDown", "expr": "promlake_writer_up == 0"}
    absent = {"alert": "Absent", "expr": 'absent(temperature{node="b"})'}
    listed = [TOTAL, HOT | {"for": "3s"}, FEW, absent, down]
    rules = write_rules(tmp_path / "rules.yml", [group(*listed, **QUICK)])
    cluster = stack.enter_context(Cluster(tmp_path))
    a, b = cluster.writer("a"), cluster.writer("b")
    first, second = (stack.enter_context(Agent(*pair)) for pair in ((a, "a"), (b, "b")))
    wait_for(lambda: all(writer.query("temperature")["result"] for writer in (a, b)))  # Or b is absent.
    flags = ["--rules", rules, "--unreachable-writers", "error", *alerting_flags]
    node = cluster.query_node(*flags)
    first.extra = own_metrics
    wait_until_sent(second, node)
    second.temperatures["b"] = 90
    wait_for(lambda: notified(webhook, "firing") == ["Hotb"])

    start_ms = now_ms()
    b.kill()
    first.temperatures["a"] = 90
    wait_for(lambda: notified(webhook, "firing") == ["Hota", "Hotb", "WriterDown"])
    first.temperatures["a"] = 20
    wait_for(lambda: notified(webhook, "resolved") == ["Hota"])
    [listed] = node.data("/api/v1/rules")["groups"]
    assert "may be incomplete" in listed["rules"][0]["lastError"]
    end_ms = start_ms + (now_ms() - start_ms) // 1000 * 1000
    b.start()
    wait_for(lambda: notified(webhook, "resolved") == ["Hota", "WriterDown"])
    wait_for(lambda: counts_since(a, start_ms, end_ms) == ["2"] * ((end_ms - start_ms) // 1000))

    [before] = node.data("/api/v1/alerts")["alerts"]
    first.extra = list
    node.kill()
    node = cluster.query_node(*flags, directory="new pod")
    [after] = wait_for(lambda: node.data("/api/v1/alerts")["alerts"])
    assert (after["state"], after["activeAt"]) == ("firing", before["activeAt"])
    wait_until_sent(second, node)
    assert [each["metric"]["alertstate"] for each in node.query('ALERTS{node="b"}')["result"]] == ["firing"]
    assert notified(webhook, "firing") == ["Hota", "Hotb", "WriterDown"]
    assert notified(webhook, "resolved") == ["Hota", "WriterDown"]


def test_a_disk_that_is_really_full_leaves_no_hole(tmp_path, disk_of_size, stack):  # noqa: F811
    def clock_has_passed(seconds):
        return server.query(f"clock > {seconds}")["result"]

    disk = disk_of_size(256 << 20)
    rules = [group({"record": "clock", "expr": "time()"}, interval="1s", query_offset="0s")]
    server = stack.enter_context(Server(disk / "data", "--rules", write_rules(tmp_path / "rules.yml", rules)))
    wait_for(lambda: clock_has_passed(0))
    with (disk / "ballast").open("wb", buffering=0) as ballast, pytest.raises(OSError):
        while True:
            ballast.write(bytes(1 << 20))
    # The log's last page may still have room.
    wait_for(
        lambda: (
            not write(
                server.url,
                [({"__name__": "filler", "noise": os.urandom(4000).hex()}, [(now_ms(), 1)])],
                check=False,
            ).is_success
        )
    )
    wait_for(lambda: server.data("/api/v1/rules")["groups"][0]["rules"][0]["health"] == "err")
    full_until = now_ms() / 1000 + 3
    wait_for(lambda: clock_has_passed(full_until))
    (disk / "ballast").unlink()
    wait_for(lambda: "infos" not in server.get("/api/v1/query", {"query": "clock[10m]"}).json())
    [series] = server.query("clock[10m]")["result"]
    times = [at for at, _ in series["values"]]
    assert times[-1] > full_until and times[-1] - times[0] == pytest.approx(len(times) - 1)
