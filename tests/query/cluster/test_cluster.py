"""Two writers, a query node, and a Ray cluster of three nodes. The tests run in order: the last break it."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.ray_cluster import ENVIRONMENT
from benchmarks.service import free_port
from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.server.demo.fleet import Fleet
from promlake.server.demo.sender import Sender
from tests.differential.answers import difference
from tests.query.cluster.support import (
    lake_server,
    metric,
    on_ray,
    ray_cluster,
    require_module,
    wait_for_cpus,
)
from tests.storage.bucket.support import start_together
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT
from tests.support.waiting import wait_for

START_MS = 1_735_689_600_000 - 3 * HOUR_MS
END_MS = START_MS + 6 * HOUR_MS
RANGE = {"start": START_MS / 1000, "end": END_MS / 1000, "step": 300}
QUERY = "stddev by (zone) (rate(jobs_total[10m]))"
# Subqueries make work out of little data: a moment of it in several tasks, and hours of it.
SLOW = {"query": 'avg by (zone) (mad_over_time(jobs_total{i=~"."}[10m:200ms]))', "step": 1500}
ENDLESS = 'sum(sum_over_time(mad_over_time(jobs_total{i="0"}[5h:100ms])[5h:100ms]))'


def counters(numbers, first_ms, end_ms):
    times_ms = range(first_ms, end_ms, MINUTE_MS)
    return [
        (
            {"__name__": "jobs_total", "i": str(i), "zone": "abc"[i % 3]},
            [(ts, ((ts - START_MS) / MINUTE_MS % 170) ** 1.1 * (i + 1)) for ts in times_ms],
        )
        for i in numbers
    ]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Series 20 to 39 are sent to both writers, and the last hour is not uploaded."""
    directory, port = tmp_path_factory.mktemp("lake"), free_port()
    address, config = f"127.0.0.1:{port}", directory / "limits.yaml"
    config.write_text("{}")
    with ExitStack() as stack:
        cluster = stack.enter_context(ray_cluster(port))
        flags = ("--role", "query", "--config", config, "--ray-task-timeout", "2m", *on_ray(address, 6000))
        first, second, local, node = start_together(
            stack,
            lake_server(directory, "a", "--writer-id", "a", *on_ray(address, 4000)),
            lake_server(directory, "b", "--writer-id", "b"),
            lake_server(directory, "local", "--role", "query"),
            lake_server(directory, "node", *flags),
        )
        for writer, numbers in ((first, range(40)), (second, range(20, 60))):
            write(writer.url, counters(numbers, START_MS, END_MS - HOUR_MS))
            writer.flush()
            write(writer.url, counters(numbers, END_MS - HOUR_MS, END_MS))
        wait_for_cpus(node, 2)
        yield SimpleNamespace(**locals())


def ask(server, query=QUERY, **parameters):
    return server.post("/api/v1/query_range", {"query": query, **RANGE, **parameters})


@contextmanager
def counted(server, *names):
    """How much each metric has grown by the end of the block."""
    before, growth = [metric(server, name) for name in names], []
    yield growth
    growth += [metric(server, name) - earlier for name, earlier in zip(names, before, strict=True)]


@contextmanager
def all_on_ray(server, queries=1):
    with counted(server, "queries_total", "fallbacks_total") as growth:
        yield
    assert growth == [queries, 0], server.log[-3000:]


@contextmanager
def limited(lake, **settings):
    def apply(settings):
        lake.config.write_text(json.dumps(settings))
        assert lake.node.post("/-/reload").is_success

    apply(settings)
    try:
        yield
    finally:
        apply({})


def busy_workers(lake):
    """Each with its node. Ray names a worker process after its task."""
    found = []
    for node in lake.cluster.nodes:
        for process in node.processes():
            with suppress(psutil.Error):
                if "promlake_task" in " ".join(process.cmdline()):
                    found.append((node, process))
    return found


def freeze_a_task(lake):
    """The worker that was running it, with its node."""

    def attempt():
        for node, process in busy_workers(lake):
            process.suspend()
            if (node, process) in busy_workers(lake):
                return node, process
            process.resume()

    return wait_for(attempt)


def wait_until_idle(lake):
    """The processes live on, and use no CPU time: no thread goes on with a cancelled task."""

    def is_idle():
        workers = [process for process in lake.cluster.processes() if process.name().startswith("ray::")]
        for process in workers:
            process.cpu_percent()
        psutil.cpu_percent(0.3)
        return all(process.cpu_percent() < 10 for process in workers)

    wait_for(lambda: not busy_workers(lake) and not metric(lake.node, "running_tasks"), 30)
    wait_for(is_idle, 30)


@pytest.mark.parametrize(
    "query",
    [
        QUERY,
        "sum(increase(jobs_total[1h] offset 10m)) / count(jobs_total @ end())",
        "topk(3, avg_over_time(jobs_total[20m]))",
        'max(rate(label_replace(jobs_total, "__name__", "gauge", "", "")[10m:1m]))',
        "max(double_exponential_smoothing(jobs_total[10m], 1, 0.5))",
    ],
)
def test_answers_notes_and_errors_are_the_local_ones(lake, query):
    with all_on_ray(lake.node):
        remote = ask(lake.node, query).json()
    assert difference(query, remote, ask(lake.local, query).json()) is None
    assert remote.get("error") or remote["data"]["result"]
    assert ("infos" in remote) == ("gauge" in query)


def test_stats_show_what_the_tasks_cost(lake):
    with counted(lake.node, 'tasks_total{outcome="done"}') as done:
        remote, local = (
            ask(server, stats="all").json()["data"]["stats"] for server in (lake.node, lake.local)
        )
    assert "ray" not in local
    assert [remote["ray"]["tasks"]] == done and done[0] > 2
    assert remote["ray"]["taskSeconds"] > 0 and remote["ray"]["peakTaskMemoryBytes"] > 0
    assert remote["seriesTouched"] == local["seriesTouched"] == 60
    assert local["samplesScanned"] <= remote["samplesScanned"] < 1.25 * local["samplesScanned"]


def test_tasks_keep_to_a_view(lake):
    with all_on_ray(lake.node):
        remote = ask(lake.node, extra_filters=['{zone="a"}', '{zone="b"}']).json()
    by_hand = ask(lake.local, QUERY.replace("jobs_total", 'jobs_total{zone!="c"}')).json()
    assert difference(QUERY, remote, by_hand) is None and len(remote["data"]["result"]) == 2


def test_tasks_see_a_write_at_once(lake):
    with all_on_ray(lake.node, 3):
        for count in (1, 2, 3):
            write(
                lake.second.url, [({"__name__": "fresh", "i": str(count)}, [(END_MS - count * HOUR_MS, 1.0)])]
            )
            [result] = lake.node.query("sum(count_over_time(fresh[5h]))", END_MS / 1000)["result"]
            assert result["value"][1] == str(count)


def test_a_writer_s_tasks_see_its_data_alone(lake):
    """The other writer has series of its own, and a sample more of one that they share."""
    write(lake.second.url, [({"__name__": "jobs_total", "i": "20", "zone": "c"}, [(START_MS - 1000, 0.0)])])
    query = "sum(count_over_time(jobs_total[7h]))"
    wait_for_cpus(lake.first, 2)
    with all_on_ray(lake.first), all_on_ray(lake.node):
        counts = [
            server.query(query, END_MS / 1000)["result"][0]["value"][1] for server in (lake.first, lake.node)
        ]
    assert counts == [str(40 * 360), str(60 * 360 + 1)]


def test_only_the_driver_process_loads_ray(lake):
    def has_ray(process):
        return any("_raylet" in region.path for region in process.memory_maps())

    server = psutil.Process(lake.node.pid)
    assert not has_ray(server)
    assert [has_ray(child) for child in server.children()] == [True]
    assert not psutil.Process(lake.local.pid).children()


def test_ray_keeps_to_loopback(lake):
    processes = [*lake.cluster.processes(), *psutil.Process(lake.node.pid).children()]
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline())
            hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts


@pytest.mark.parametrize(
    ("query", "limit", "setting"),
    [
        # One task, whose 345 samples are near enough to the limit for the estimate to pass.
        ('sum(changes(jobs_total{i="0"}[345m]))', 300, "max_query_samples"),
        ('sum(max_over_time(jobs_total{i="0"}[5h:100ms]))', "2MiB", "max_query_memory"),
    ],
)
def test_a_limit_stops_a_task(lake, query, limit, setting):
    parameters = {"query": query, "time": END_MS / 1000}
    with limited(lake, **{setting: limit}), counted(lake.node, 'tasks_total{outcome="stopped"}') as stopped:
        reply = lake.node.post("/api/v1/query", parameters)
    assert reply.status_code == 422 and f"but {setting} is" in reply.json()["error"]
    assert stopped == [1]
    assert lake.node.post("/api/v1/query", parameters).is_success


@pytest.mark.parametrize("way", ["cancel", "timeout", "hang up"])
def test_the_end_of_a_query_ends_its_tasks(lake, way):
    target = f"/api/v1/query?query={ENDLESS}&time={END_MS / 1000}" + "&timeout=3s" * (way == "timeout")
    host, port = lake.node.url.removeprefix("http://").split(":")
    with counted(lake.node, 'tasks_total{outcome="cancelled"}', "fallbacks_total") as growth:
        with socket.create_connection((host, int(port)), 60) as connection:
            connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            [(_, worker)] = wait_for(lambda: busy_workers(lake))
            if way == "cancel":
                [read] = lake.node.get("/api/v1/status/running_queries").json()["data"]
                assert lake.node.post("/api/v1/admin/cancel_query", {"id": read["id"]}).is_success
            if way != "hang up":
                assert connection.recv(12).endswith(b"499" if way == "cancel" else b"503")
        wait_until_idle(lake)
    assert growth == [1, 0]
    assert worker.is_running()


def test_a_query_does_not_wait_for_a_busy_cluster(lake):
    flags = ("--role", "query", "--ray-task-timeout", "6s", *on_ray(lake.address, 6000))
    expected = ask(lake.node).content
    with lake_server(lake.directory, "impatient", *flags) as impatient, ThreadPoolExecutor() as pool:
        wait_for_cpus(impatient, 2)
        hog = {"query": ENDLESS.replace('i="0"', 'i=~"0|1"'), "time": END_MS / 1000}
        hogging = pool.submit(lake.node.post, "/api/v1/query", hog)
        wait_for(lambda: len(busy_workers(lake)) == 2)
        try:
            assert [ask(impatient).content for _ in range(2)] == [expected] * 2
        finally:
            [read] = lake.node.get("/api/v1/status/running_queries").json()["data"]
            lake.node.post("/api/v1/admin/cancel_query", {"id": read["id"]})
        assert hogging.result().status_code == 499
        reasons = ("timeout", "unavailable")
        assert [metric(impatient, f'fallbacks_total{{reason="{reason}"}}') for reason in reasons] == [1, 1]
    wait_until_idle(lake)


def test_the_example_for_ray_data_agrees_with_sql_and_counts_a_pair_once(lake):
    require_module("pandas")
    fleet = Fleet(
        12, END_MS - 3 * HOUR_MS, interval_ms=MINUTE_MS, job_minutes=40, metrics="DCGM_FI_DEV_GPU_.*"
    )
    Sender(f"{lake.second.url}/api/v1/write").send_history(fleet, END_MS, lambda: None)
    query = """
        SELECT coalesce(labels['exported_namespace'], ''), avg(value)
        FROM samples WHERE metric = 'DCGM_FI_DEV_GPU_TEMP' GROUP BY 1
    """
    expected = dict(lake.local.post("/api/v1/sql", {"query": query}).json()["data"]["rows"])
    for writer, offset_ms in ((lake.first, 0), (lake.second, 4000)):
        scrapes = [(START_MS + offset_ms + minute * MINUTE_MS, 7.0) for minute in range(100)]
        write(writer.url, [({"__name__": "DCGM_FI_DEV_GPU_TEMP", "exported_namespace": "pair"}, scrapes)])
        writer.flush()
    example = (CHECKOUT / "docs/ray.md").read_text().partition("## Large SQL")[2]
    program = re.search(r"```python\n(.*?)```", example, re.S)[1]
    bucket = lake.directory / "bucket"
    run = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | ENVIRONMENT | {"RAY_ADDRESS": lake.address, "LAKE": bucket.as_uri()},
        cwd=lake.directory,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr[-5000:]
    totals = json.loads(run.stdout.splitlines()[-1])
    assert len(expected) > 2 and totals["count"]["pair"] == 100
    assert totals["mean"] == pytest.approx(expected | {"pair": 7.0}, rel=1e-9)


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_killed_worker_or_node_changes_no_byte(lake, victim):
    with all_on_ray(lake.node, 2), ThreadPoolExecutor() as pool:
        expected = ask(lake.node, **SLOW)
        wait_for(lambda: not busy_workers(lake))
        asking = pool.submit(ask, lake.node, **SLOW)
        node, process = freeze_a_task(lake)
        assert not asking.done()
        process.kill() if victim == "worker" else lake.cluster.remove(node)
        assert expected.is_success and asking.result().content == expected.content


def test_the_server_outlives_the_cluster_and_finds_the_next(lake):
    slow, expected = ask(lake.node, **SLOW).content, ask(lake.node).content
    wait_for(lambda: not busy_workers(lake))
    with counted(lake.node, 'fallbacks_total{reason="failed"}') as failed, ThreadPoolExecutor() as pool:
        asking = pool.submit(ask, lake.node, **SLOW)
        freeze_a_task(lake)
        for node in list(lake.cluster.nodes):
            lake.cluster.remove(node)
        assert asking.result().content == slow
    assert failed == [1] and "is out of reach" in lake.node.log

    lake.first.stop()
    lake.first.start()
    write(lake.first.url, [({"__name__": "meanwhile"}, [(END_MS, 7.0)])])
    for server in (lake.first, lake.node):
        with counted(server, 'fallbacks_total{reason="unavailable"}') as unavailable:
            assert server.query("sum(meanwhile)", END_MS / 1000)["result"][0]["value"][1] == "7"
        assert unavailable == [1]

    with ray_cluster(lake.port, workers=1):
        wait_for_cpus(lake.node, 1)
        with all_on_ray(lake.node):
            assert difference(QUERY, ask(lake.node).json(), json.loads(expected)) is None
        [driver] = psutil.Process(lake.node.pid).children()
        lake.node.kill()
        wait_for(lambda: not driver.is_running() or driver.status() == psutil.STATUS_ZOMBIE)
