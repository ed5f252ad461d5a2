"""A request with `stats` is never answered from the cache, so it gives the answer to compare with."""

import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from promlake.common.units import HOUR_MS, now_ms
from tests.support.remote_write import STALE, Exemplar, Histogram, Series, write
from tests.support.server import Server

# Seconds. The random history crosses midnight.
MIDNIGHT = 20_000 * 86_400
STEP = 15

REUSED = [
    "load",
    "load > 50",
    "-load offset 2m",
    "load offset -90s",
    "load - load offset 10m + time()",
    "timestamp(load)",
    "rate(load[1m])",
    "sum by (zone) (rate(work_total[2m]))",
    "avg_over_time(load[1m])",
    "predict_linear(load[3m], 60)",
    "topk(2, load % 3)",
    "quantile(0.5, load)",
    "max_over_time(sum(load offset -1m)[3m:40s] offset -45s)",
    "min_over_time(load[10s:7s])",
    "load * on (node) group_left (pod) owner",
    'absent(load{node="1"}) or load unless work_total > 2000',
    'scalar(load{node="2"})',
    'label_replace(load, "host", "n$1", "node", "(.*)")',
    "latency",
    "sum(rate(latency[1m]))",
    "histogram_quantile(0.9, rate(latency[2m]))",
    "increase(work_total[step() * 4] smoothed) + fill(7) load smoothed",
    'sort_desc(label_replace(owner, "pod", "", "node", ".*"))',
]
OTHERS = [
    "load @ end()",
    "load - load @ start()",
    f"load @ {MIDNIGHT - 300}",
    "sum_over_time(load[10m])",
    "topk(1, count by (zone) (load))",
    "limitk(2, load)",
    'count_values("value", load % 3)',
    "quantile(time() % 7, load)",
    "max_over_time(load[range() + 1m]) + end() - start()",
    "rate(fickle[1m])",
    "max(fickle)",
    "vector(time())",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data"), "--retention=0", "--enable-admin-api") as server:
        yield server


# The results of tiny reads are not kept, and no long text is tiny.
NOT_TINY = " " * 5000


def ask(server, query, start, end, **params):
    params = {"query": query, "start": start, "end": end, "step": STEP, **params}
    return server.post("/api/v1/query_range", params).json()


def checked(server, query, start, end, **params):
    cached = ask(server, query + NOT_TINY, start, end, **params)
    whole = ask(server, query, start, end, stats="all", **params)
    whole.get("data", {}).pop("stats", None)
    assert cached == whole, (query, start, end, params)
    return cached


def metric(server, name, **labels):
    lines = (line for line in server.get("/metrics").text.splitlines() if line.startswith(name))
    families = text_string_to_metric_families("\n".join(lines))
    return sum(s.value for f in families for s in f.samples if labels.items() <= s.labels.items())


def hits(server):
    return metric(server, "promlake_result_cache_queries_total", outcome="hit")


def steady(name, start, end, value=1, **labels):
    return Series({"__name__": name, **labels}, [(t * 1000, value) for t in range(start, end + 1, STEP)])


def delete(server, selector, start, end):
    params = {"match[]": selector, "start": start, "end": end}
    server.post("/api/v1/admin/tsdb/delete_series", params).raise_for_status()


def scrape(chance, second):
    series, age = [], second - MIDNIGHT + 3600

    def add(name, node, value, **labels):
        labels = {"__name__": name, "node": str(node), "zone": "ab"[node % 2], **labels}
        series.append((labels, [(second * 1000 + chance.choice([0, 0, 1, 999]), value)]))

    histogram = Histogram(count=3 * age, sum=age / 4, positive={0: age, 2: 2 * age})
    for node in range(age // 600, age // 600 + 6):
        if chance.random() < 0.9:
            add("load", node, STALE if chance.random() < 0.05 else chance.randrange(400) / 4)
            add("work_total", node, age * (node + 1) % 5000)
        add("owner", node, 1, pod=f"pod{node}")
        add("latency", node, histogram)
    add("fickle", 0, histogram if chance.random() < 0.03 else age)
    return series


def test_random_writes_late_samples_and_deletes_never_change_an_answer(server):
    chance, now = random.Random(8), MIDNIGHT - 240
    write(server.url, [one for t in range(now - 2400, now + 1, STEP) for one in scrape(chance, t)])
    reused = dict.fromkeys(REUSED, 0)
    for turn in range(16):
        for _ in range(chance.randrange(4)):
            now += STEP
            write(server.url, scrape(chance, now))
        past = now - chance.randrange(900)
        if turn % 3 == 1:
            server.post("/api/v1/admin/tsdb/clean_tombstones").raise_for_status()  # Or it may be refused.
            newcomer = steady("load", past, past + 30, node="late", turn=str(turn))
            write(server.url, chance.choice([scrape(chance, past), [newcomer]]))
        elif turn % 8 == 3:
            delete(server, f'{{zone="{chance.choice("ab")}"}}', past, past + chance.randrange(200))
        elif turn % 8 == 6:
            server.flush()
        start, end = now - 1200 + chance.choice([0, 0, 0, 45, -45]), now + chance.choice([0, 0, 7, 60, -60])
        params = chance.choice([{}, {}, {}, {"limit": 3}, {"lookback_delta": 20}])
        for query in REUSED + OTHERS:
            before = hits(server) if turn == 2 else None
            answer = checked(server, query, start, end, **params)
            assert answer["status"] == "success" or query in OTHERS, answer
            if before is not None and query in reused:
                reused[query] += hits(server) - before
    assert all(reused.values()), reused
    assert hits(server) > 4 * len(REUSED)


def test_views_share_no_plan_and_no_result(server):
    start = MIDNIGHT + 4 * 86_400
    teams = {"a": 1, "b": 2}
    write(
        server.url, [steady("owned", start, start + 900, value, team=team) for team, value in teams.items()]
    )
    for end in range(start + 600, start + 660, STEP):
        for team, value in teams.items():
            view = {"extra_filters[]": f'{{team="{team}"}}'}
            (one,) = checked(server, "owned * 1", start, end, **view)["data"]["result"]
            (latest,) = server.data("/api/v1/query", {"query": "owned * 1", "time": end, **view})["result"]
            assert one["metric"] == latest["metric"] == {"team": team}
            assert one["values"][-1] == latest["value"] == [end, str(value)]


def test_a_refresh_reads_only_what_is_new_or_changed(server):
    start = MIDNIGHT + 86_400
    end = start + 7200
    write(server.url, [steady("quiet", start, end, node=str(node)) for node in range(5)])

    def evaluated_steps(shift):
        before = metric(server, "promlake_result_cache_steps_total", source="engine")
        checked(server, "sum(quiet)", start + shift, end + shift)
        return metric(server, "promlake_result_cache_steps_total", source="engine") - before

    assert evaluated_steps(0) == 481
    old_exemplar = Exemplar(start * 1000, 1, {"trace": "a"})
    write(server.url, [steady("quiet", end + 15, end + 30, node="0")._replace(exemplars=[old_exemplar])])
    assert evaluated_steps(30) == 3
    write(server.url, [steady("quiet", end - 120, end - 120, node="late")])
    assert evaluated_steps(30) == 12

    def scanned_samples(**params):
        before = metric(server, "promlake_read_samples_total")
        ask(server, "sum(quiet)" + NOT_TINY, start + 30, end + 30, **params)
        return metric(server, "promlake_read_samples_total") - before

    assert 0 < 10 * scanned_samples() < scanned_samples(stats="all")


def test_a_note_leaves_with_the_steps_that_caused_it(server):
    start = MIDNIGHT + 2 * 86_400
    write(server.url, [steady("brief", start, start + 60), steady("other", start, start + 1200)])
    assert "infos" in checked(server, "rate(brief[1m])", start, start + 600)
    assert "infos" in checked(server, "rate(brief[1m])", start + 30, start + 630)
    assert "infos" not in checked(server, "rate(brief[1m])", start + 300, start + 900)


@pytest.mark.parametrize(
    ("query", "are_merged"),
    [
        ('last_over_time({__name__=~"twin_.*"}[1m]) + delta({__name__=~"twin_.*"}[1m])', False),
        ('-{__name__=~"twin_.*"}', True),
        ('label_replace({__name__=~"twin_.*"}, "__name__", "same", "job", ".*")', True),
        ('label_join({__name__=~"twin_.*"}, "__name__", "", "job")', True),
    ],
)
def test_twins_hours_apart_are_still_one_series_or_an_error(server, query, are_merged):
    start = MIDNIGHT + 3 * 86_400
    first, second = steady("twin_a", start, start + 60), steady("twin_b", start + 11_000, start + 11_060)
    write(server.url, [twin._replace(labels={**twin.labels, "job": "j"}) for twin in (first, second)])
    assert checked(server, query, start, start + 9000)["data"]["result"]
    both = checked(server, query, start, start + 11_100)
    assert len(both["data"]["result"]) == 1 if are_merged else "same labelset" in both["error"]


def test_a_lost_file_takes_its_results_with_it_and_the_budget_holds(tmp_path):
    start = (now_ms() // HOUR_MS - 12) * 3600  # Too old for hot copies.
    end = start + 3 * 3600 - STEP
    with Server(tmp_path, "--sample-cache-size=0", "--result-cache-size=64KiB") as server:
        write(server.url, [steady("up", start, end)])
        server.flush()
        whole = checked(server, "up", start, end)
        sorted(tmp_path.glob("samples/*/*/*.parquet"))[1].write_bytes(b"damaged")
        assert "warnings" in ask(server, "count(up)", start, end)
        for _ in range(2):
            answer = checked(server, "up", start, end)
            assert answer["warnings"] and answer["data"] != whole["data"]

        for number in range(30):
            checked(server, f"up + {number}", end - 1800, end)
        assert 32 * 1024 < metric(server, "promlake_result_cache_bytes") <= 64 * 1024
