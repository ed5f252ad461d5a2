"""Rate limits. A real server's budgets are set so small that one request spends them for hours."""

import asyncio
import itertools
import random
import uuid
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from promlake.common.errors import OverLimitError, RateLimitedError
from promlake.query.api.labels import LabelNamesLookup, LabelValuesLookup
from promlake.query.api.metadata import MetadataLookup
from promlake.query.api.series import SeriesLookup
from promlake.query.guard.budgets import MAX_BUCKETS, Budget, Budgets
from promlake.query.guard.prices import Price, estimated_seconds, reply_seconds
from promlake.query.guard.read import Kind, SelectorRange
from promlake.query.guard.refusals import check_scanned
from promlake.query.guard.requester import Requester
from promlake.query.guard.settings import GuardSettings
from promlake.query.meter import Cost
from promlake.query.promql.parser import parse_selector
from tests.query.guard.support import ANYONE, END, START, metric, query, reconfigure

RANGE_MS = (START * 1000, END * 1000)
WIDE_LOOKUP = ("/api/v1/series", {"match[]": '{le!=""}', "limit": 40000})
LOOKUP = ("/api/v1/series", {"match[]": "latency_bucket"})
CHEAP_LOOKUP = ("/api/v1/label/instance/values", {"match[]": "gpu_util"})
QUERY = ("/api/v1/query", {"query": "sum(gpu_util)", "time": END})
WIDE_QUERY = ("/api/v1/query", {"query": 'count({__name__=~".+"})', "time": END})
ALERT = {"FromAlert": "true"}

_variation = itertools.count(1)


def tiny_budgets(**others):
    """They differ each time, since only a changed budget starts afresh."""
    names = [f"{budget}_{part}" for budget in Budget for part in ("rate", "burst")]
    sizes = dict.fromkeys(names, 1e-9 * next(_variation))
    return sizes | {"global_budget_factor": 1e12, "cheap_lookup_cost": 0.01, "repeat_delay": "0"} | others


@pytest.fixture
def frozen_clock(monkeypatch):
    """Every loop is tight, however slow the machine."""
    monkeypatch.setattr("promlake.query.guard.loops.time", SimpleNamespace(monotonic=lambda: 0.0))


def statuses(server, request, count=2, headers=None):
    return [server.get(*request, headers=headers).status_code for _ in range(count)]


def test_past_its_budget_a_client_gets_429_with_a_wait_and_a_reason(server):
    reconfigure(server, **tiny_budgets())
    assert statuses(server, QUERY, 1) == [200]
    reply = server.get(*QUERY)
    assert reply.status_code == 429 and int(reply.headers["Retry-After"]) > 1
    assert "127.0.0.1" in reply.json()["error"] and "query_rate" in reply.json()["error"]
    # Grafana shows no more of it.
    assert len(reply.content) < 1024


def test_each_budget_is_spent_alone_and_cheap_lookups_outlast_them_all(server):
    reconfigure(server, **tiny_budgets())
    for request, headers in [
        (WIDE_LOOKUP, None),
        (LOOKUP, None),
        (WIDE_QUERY, None),
        (QUERY, None),
        (QUERY, ALERT),
    ]:
        assert statuses(server, request, headers=headers) == [200, 429], request
    for request in [
        CHEAP_LOOKUP,
        ("/api/v1/label/__name__/values", {"limit": 40000}),
        ("/api/v1/label/__name__/values", {"match[]": '{__name__=~".*lat.*"}'}),
        ("/api/v1/labels", {}),
        ("/api/v1/metadata", {}),
        ("/api/v1/series", {"match[]": '{le!=""}', "limit": 10}),
        ("/-/healthy", {}),
        ("/-/ready", {}),
    ]:
        assert statuses(server, request) == [200, 200], request


def test_users_and_dashboards_have_their_own_budgets_but_panels_do_not(server):
    reconfigure(server, **tiny_budgets())
    for headers in [{}, {"X-Grafana-User": "ann"}, {"X-Dashboard-Uid": "a"}, {"X-Dashboard-Uid": "b"}]:
        assert statuses(server, QUERY, headers=headers) == [200, 429]
    assert statuses(server, QUERY, 1, {"X-Dashboard-Uid": "a", "X-Panel-Id": "2"}) == [429]


def test_forged_headers_meet_the_global_budget(server):
    reconfigure(server, **tiny_budgets(global_budget_factor=2))
    replies = [server.get(*QUERY, headers={"X-Grafana-User": uuid.uuid4().hex}) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [200, 429]
    assert "global_budget_factor" in replies[1].json()["error"]


def test_overrides_apply_on_reload_to_the_clients_that_they_name(server):
    budgets, vip = tiny_budgets(), {"X-Grafana-User": "vip"}
    reconfigure(server, **budgets)
    assert statuses(server, QUERY, headers=vip) == [200, 429]

    overrides = [
        {"address": "10.0.0.0/8", "unlimited": True},
        {"address": "127.0.0.0/8", "user": "vip", "query_burst": 100},
        {"dashboard": "wall", "unlimited": True},
    ]
    reconfigure(server, **budgets, client_limits=overrides)
    assert statuses(server, QUERY, headers=vip) == [200, 200]
    assert statuses(server, LOOKUP, headers=vip) == [200, 429]
    assert statuses(server, LOOKUP, headers={"X-Dashboard-Uid": "wall"}) == [200, 200]
    assert statuses(server, QUERY) == [200, 429]


def test_observe_only_logs_and_serves_while_the_caps_hold(server):
    reconfigure(server, **tiny_budgets(rate_limits_observe_only=True, max_lookup_series=10))
    observed, logged = metric(server, "promlake_reads_over_budget_total", action="observed"), len(server.log)
    assert statuses(server, QUERY, 3) == [200] * 3
    assert metric(server, "promlake_reads_over_budget_total", action="observed") == observed + 2
    lines = [line for line in server.log[logged:].splitlines() if "would refuse" in line]
    assert len(lines) == 2 and "sum(gpu_util)" in lines[0]
    assert statuses(server, LOOKUP) == [422, 422]


def test_a_client_that_is_refused_in_a_tight_loop_is_held_back(make_reads, registry, frozen_clock):
    reads = make_reads(max_lookup_series=10, lookup_burst=1e-9, lookup_rate=1e-9, repeat_delay="1ms")

    def held():
        return registry.get_sample_value("promlake_reads_held_total", {"reason": "refused"})

    async def loop(count):
        for _ in range(count):
            with pytest.raises(OverLimitError):
                await reads.serve(ANYONE, SeriesLookup(['{le!=""}'], *RANGE_MS))
            with pytest.raises(RateLimitedError):
                await reads.serve(ANYONE, LabelNamesLookup(['{le!=""}'], *RANGE_MS))

    async def scenario():
        await reads.serve(ANYONE, LabelNamesLookup(['{le!=""}'], *RANGE_MS))
        await loop(40)
        assert not held()
        await loop(20)
        assert held()

    asyncio.run(scenario())


def test_a_crowd_on_one_cheap_lookup_is_slowed_but_a_single_loop_is_not(make_reads, registry, frozen_clock):
    reads = make_reads(repeat_delay="1ms")

    async def loop():
        for _ in range(100):
            assert (await reads.serve(ANYONE, MetadataLookup())).body

    async def scenario():
        await loop()
        assert not registry.get_sample_value("promlake_reads_held_total", {"reason": "repeated"})
        await asyncio.gather(loop(), loop(), loop())
        assert registry.get_sample_value("promlake_reads_held_total", {"reason": "repeated"})

    asyncio.run(scenario())


@pytest.mark.parametrize("selector", ['gpu_util{{instance="node-{}"}}', "metric_{}"])
def test_a_flood_of_distinct_cheap_lookups_gives_way(make_reads, registry, frozen_clock, selector):
    reads, numbers = make_reads(repeat_delay="1ms"), itertools.count()

    def served(lane):
        return registry.get_sample_value("promlake_reads_by_lane_total", {"lane": lane})

    async def flood(count):
        for _ in range(count):
            await reads.serve(ANYONE, SeriesLookup([selector.format(next(numbers))], *RANGE_MS))

    async def scenario():
        await asyncio.gather(*(flood(25) for _ in range(20)))
        before, normal_before = served("background"), served("normal")
        await asyncio.gather(
            *(flood(1) for _ in range(20)),
            reads.serve(ANYONE, LabelValuesLookup("gpu", ["gpu_util"], *RANGE_MS)),
            query(reads, 'gpu_util{instance="node-0001"}', END * 1000),
        )
        assert served("background") - before >= 12
        assert served("normal") - normal_before >= 2

    asyncio.run(scenario())


@pytest.mark.parametrize("selector", ['gpu_util{{instance="node-{}"}}', '{{gpu!="",job!="{}"}}'])
def test_a_dashboards_lookup_passes_a_flood_or_a_storm_at_its_address(make_reads, frozen_clock, selector):
    reads, numbers = make_reads(repeat_delay="0"), itertools.count()

    def ask():
        return reads.serve(ANYONE, SeriesLookup([selector.format(next(numbers))], *RANGE_MS, limit=1))

    async def scenario():
        for _ in range(450):
            await ask()
        reads.reconfigure(GuardSettings(repeat_delay="1h"))
        crowd = [asyncio.create_task(ask()) for _ in range(20)]
        own = reads.serve(ANYONE, SeriesLookup(['gpu_util{job="gpu",gpu="1"}'], *RANGE_MS))
        assert (await asyncio.wait_for(asyncio.create_task(own), 60)).body
        for task in crowd:
            task.cancel()
        await asyncio.wait(crowd)

    asyncio.run(scenario())


def test_a_storm_of_ever_different_catch_alls_is_held_back_unparsed(make_reads, registry, frozen_clock):
    reads, parsed = make_reads(repeat_delay="1000d"), []
    reads.observe(lambda kind, text, ranges: parsed.append(text))
    particular = ["gpu_util", 'gpu_util{job!=""}', '{"gpu_util"}', '{job="none"}', '{gpu=~"1|2"}']

    def ask(selector):
        return asyncio.create_task(reads.serve(ANYONE, SeriesLookup([selector], *RANGE_MS, limit=1)))

    async def scenario():
        storm = [ask(selector) for selector in itertools.islice(wide_selectors(1), 200)]
        await asyncio.wait_for(asyncio.gather(*map(ask, particular)), 60)
        for task in storm:
            task.cancel()
        await asyncio.wait(storm)

    asyncio.run(scenario())
    assert registry.get_sample_value("promlake_reads_held_total", {"reason": "repeated"}) >= 149
    assert len(parsed) <= 51 + len(particular)


def wide_selectors(seed):
    draw, labels = random.Random(seed), ("le", "__name__", "job", "instance")
    while True:
        wanted = draw.choice(labels) + draw.choice(('!=""', '=~".+"', '=~"..*"', '!~""', '=~"[^ ]+"'))
        yield f'{{{wanted},{draw.choice(labels)}{draw.choice(("!=", "!~"))}"{draw.getrandbits(64):x}"}}'


def test_the_defaults_carry_a_large_fleets_dashboard_through_an_hour_of_refreshes(monkeypatch):
    gpus, now = 60_000, [0.0]
    monkeypatch.setattr("promlake.query.guard.budgets.time", SimpleNamespace(monotonic=lambda: now[0]))
    settings, budgets = GuardSettings(), Budgets()
    panels = [
        Cost(series=gpus * metrics, samples=gpus * metrics * 6 * 240) for metrics in [1] * 20 + [4] * 10
    ]
    for now[0] in range(0, 3600, 30):
        for panel in panels:
            check_scanned(panel, settings, is_estimate=True)
            price = Price(estimated_seconds(Kind.QUERY_RANGE, panel) + reply_seconds(5_000_000))
            assert budgets.refusal(ANYONE, Budget.QUERY, price, settings) is None
            budgets.spend(ANYONE, Budget.QUERY, price, settings)


def test_the_table_of_clients_is_bounded_and_never_forgets_the_global_budget():
    settings, budgets = GuardSettings(query_rate=1e-6), Budgets()
    for number in range(2 * MAX_BUCKETS):
        budgets.spend(Requester(address="a", user=str(number)), Budget.QUERY, Price(0.1), settings)
    assert len(budgets.buckets) == MAX_BUCKETS
    assert "All clients" in str(budgets.refusal(ANYONE, Budget.QUERY, Price(0), settings))


@pytest.mark.parametrize(
    ("selector", "is_catch_all"),
    [
        ('{le!=""}', True),
        ('{__name__=~".+", __ignore_usage__=""}', True),
        ('{__name__=~"[a-z].*", job!~"a|b", pod=~".*"}', True),
        ('up{le!=""}', False),
        ('{job="node"}', False),
        ('{__name__=~"DCGM_.*"}', False),
        ('{instance=~"(a|b)"}', False),
    ],
)
def test_which_selectors_ask_for_nothing_in_particular(selector, is_catch_all):
    assert SelectorRange(parse_selector(selector), 0, 0).is_catch_all == is_catch_all


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocked_reads": [{"pattern": "("}]}, "not a regular expression"),
        ({"client_limits": [{"query_rate": 1}]}, "say which clients"),
        ({"client_limits": [{"address": "grafana"}]}, "IPv4 or IPv6"),
        ({"query_rate": 0}, "greater than 0"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        GuardSettings(**settings)


def test_parsing_is_charged_even_when_it_fails(server):
    reconfigure(server, **tiny_budgets())
    invalid = ("/api/v1/query", {"query": "a + " * 2000})
    assert statuses(server, invalid) == [400, 429]
