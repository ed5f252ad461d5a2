"""Rules that differ only in label values and numbers run as one, and must give what each would give alone."""

import random

import pytest

from promlake.common.units import SECOND_MS
from promlake.query.engine.operators import members
from promlake.rules import family, watch
from promlake.rules.overdue import NONE_OVERDUE
from tests.rules.rig import Rig, group
from tests.rules.test_late_samples import Nodes, firing, reads, stored

NODES = ["a", "b.c", "(d)", "absent"]
MERGED = [
    "heat{node=N} > 50",
    "sum(heat{node=N}) / on () group_left count(work{host=N})",
    "max without (node) (rate(heat{node=N}[1m]))",
    "sum by (gpu) (heat{node=N}) / heat{node=N}",
    "heat{node=N} unless ignoring (node, host) work{host=N} > 50",
    "sum(heat{node=N} > 90) or on () sum(work{host=N})",
    "timestamp(heat{node=N} offset 15s) - on (gpu) group_right (node) work{host=N}",
    'count_values("node", heat{node=N} > bool 50)',
    'quantile(0.3, max_over_time(label_replace(heat{node=N}, "node", "", "", "")[1m:15s])) + time()',
    "sum(heat{node=N}) or vector(0)",
    "heat{node=N} / on () group_left sum(heat)",
]
ALONE = [
    "absent(heat{node=N})",
    "heat{node=N} / scalar(sum(work{host=N}))",
    "topk(1, heat{node=N})",
]


def groups_of(*rules, nodes=NODES, **more):
    def filled(rule, node):
        return rule | {"expr": rule["expr"].replace("=N", f'="{node}"'), "labels": {"of": node}}

    return [group(*(filled(rule, node) for rule in rules), name=node, **more) for node in nodes]


def scrape(rig, rng):
    rig.write(
        [
            ({"__name__": metric, label: node, "gpu": str(gpu)}, [(rig.now_ms, rng.randrange(100))])
            for metric, label in (("heat", "node"), ("work", "host"))
            for count, node in enumerate(NODES[:-1], 1)
            for gpu in range(count)
        ]
    )


def test_each_records_what_its_own_query_gives(tmp_path):
    def by_labels(found):
        dropped = {"__name__": "", "of": ""}
        return {str(sorted((each.labels | dropped).items())): each.floats for each in found}

    rules = [{"record": f"r{number}", "expr": expr} for number, expr in enumerate(MERGED + ALONE)]
    with Rig(tmp_path, *groups_of(*rules)) as rig:
        rng = random.Random(0)
        rig.run(0.5, lambda: scrape(rig, rng))
        before = reads(rig)
        rig.run(0.25, lambda: scrape(rig, rng))
        assert reads(rig) - before <= len(MERGED) + len(ALONE) * len(NODES) + 1
        for each in rig.manager.groups:
            for rule in each.rules:
                read_ms = each.evaluated_ms - 15 * SECOND_MS
                recorded = rig.query(f'{rule.spec.name}{{of="{each.spec.name}"}}', read_ms, stored=True)
                assert by_labels(recorded) == by_labels(rig.query(rule.spec.query, read_ms)), rule.spec.query
                assert rule.state.health == "ok"


def test_an_error_or_a_limit_fails_only_its_own_rule(tmp_path):
    rules = [
        {"record": "joined", "expr": "sum(heat{node=N}) * on () work{host=N}"},
        {"record": "copy", "expr": "heat{node=N}"},
    ]
    with Rig(tmp_path, *groups_of(*rules, limit=2)) as rig:
        rig.run(0.75, lambda: scrape(rig, random.Random(0)))
        health = [[rule.state.health for rule in each.rules] for each in rig.manager.groups]
        assert health == [["ok", "ok"], ["err", "ok"], ["err", "err"], ["ok", "ok"]]
        assert [each.labels["of"] for each in rig.query("joined", stored=True)] == ["a"]


def test_of_two_rules_that_write_one_series_the_first_wins(tmp_path):
    rules = [{"record": "twice", "expr": f"vector({value})"} for value in (2, 1, 3)]
    with Rig(tmp_path, group(*rules)) as rig:
        rig.run(0.5)
        assert set(stored(rig, "twice")) == {2}


def test_a_refused_result_fails_only_its_own_rule(tmp_path):
    two = 'vector(1) or label_replace(vector(1), "a", "b", "", "")'
    rules = [{"record": "one", "expr": "vector(1)"}, {"record": "two", "expr": two}]
    with Rig(tmp_path, group(*rules), max_active_series_per_metric=1) as rig:
        rig.run(0.5)
        assert [rule.state.health for rule in rig.manager.groups[0].rules] == ["ok", "err"]
        assert set(stored(rig, "one")) == {1}


def check_that_a_late_node_holds_only_its_own_rules(rig):
    nodes = Nodes(rig)
    nodes.run(1.25)
    nodes.run(1, silent="a", a=90, b=90)
    assert [alert["labels"]["of"] for alert in rig.alerts() if alert["state"] == "firing"] == ["b"]
    assert len(stored(rig, 'total{of="a"}')) < len(stored(rig, 'total{of="b"}'))
    rig.reload(*groups_of(*LATE_RULES, nodes="abc"))
    nodes.run(0.25, silent="a")
    before = reads(rig)
    nodes.run(0.25)
    assert stored(rig, 'total{of="a"}') == stored(rig, 'total{of="b"}')
    assert firing(rig) == ["Hot", "Hot"]
    return reads(rig) - before


LATE_RULES = [
    {"record": "total", "expr": "sum(temperature{node=N})"},
    {"alert": "Hot", "expr": "avg(temperature{node=N}) > 80", "for": "15s"},
]


def test_a_late_node_holds_only_its_own_rules_and_too_many_series_are_read_apart(tmp_path, monkeypatch):
    with Rig(tmp_path / "together", *groups_of(*LATE_RULES, nodes="abcd")) as rig:
        together = check_that_a_late_node_holds_only_its_own_rules(rig)
    for module in (family, watch):
        monkeypatch.setattr(module, "MOST_MERGED_SERIES", 1)
    with Rig(tmp_path / "apart", *groups_of(*LATE_RULES, nodes="abcd")) as rig:
        assert check_that_a_late_node_holds_only_its_own_rules(rig) > 2 * together


def test_a_family_or_a_watch_that_reads_too_much_is_halved(tmp_path, monkeypatch):
    for module in (family, watch):
        monkeypatch.setattr(module, "MOST_MERGED_SERIES", 3)
    names = "abcdefghijkl"
    with Rig(tmp_path, *groups_of(LATE_RULES[0], nodes=names)) as rig:
        nodes = Nodes(rig, names)
        nodes.run(1, **{name: ord(name) for name in names})
        before = reads(rig)
        nodes.run(0.25)
        assert reads(rig) - before == 2 * len(names) // 3
        assert [set(stored(rig, f'total{{of="{name}"}}')) for name in names] == [{ord(n)} for n in names]


DIAGONAL = [
    group(
        {"record": "total", "expr": f'sum(heat{{node="{name}",gpu="{name}"}})', "labels": {"of": name}},
        name=name,
    )
    for name in "abc"
]


@pytest.mark.parametrize("most_strays", [256, 0])
def test_nobody_waits_for_a_series_that_only_the_merged_selector_finds(tmp_path, monkeypatch, most_strays):
    monkeypatch.setattr(watch, "_MOST_STRAYS_A_MEMBER", most_strays)

    def run(minutes, silent):
        pairs = [node + gpu for node in "abc" for gpu in "abc" if node + gpu not in silent]
        labels = [{"__name__": "heat", "node": node, "gpu": gpu} for node, gpu in pairs]
        rig.run(minutes, lambda: rig.write([(each, [(rig.now_ms, 1)]) for each in labels]))
        rules = [rule for each in rig.manager.groups for rule in each.rules]
        return [rule.inputs[0].watched.overdue is not NONE_OVERDUE for rule in rules]

    with Rig(tmp_path, *DIAGONAL) as rig:
        assert run(1.5, []) == [False] * 3
        assert run(1, ["ab", "ca"]) == [False] * 3
        assert not any(rule.state.open for each in rig.manager.groups for rule in each.rules)
        rig.reload(*DIAGONAL)
        assert run(1, ["ab", "ca", "bb"]) == [False, True, False]
        assert set(stored(rig, "total")) == {1}


@pytest.mark.parametrize(("most_samples", "queries"), [(1000, 1), (1, 3)])
def test_rules_run_alone_where_strays_would_cost_more(tmp_path, monkeypatch, most_samples, queries):
    monkeypatch.setattr(members, "_MOST_STRAY_SAMPLES_A_MEMBER", most_samples)
    labels = [{"__name__": "heat", "node": node, "gpu": gpu} for node in "abc" for gpu in "abc"]
    with Rig(tmp_path, *DIAGONAL, rule_max_hold="0s") as rig:
        rig.write([(each, [(rig.now_ms - 120 * SECOND_MS, 1)]) for each in labels])
        rig.run(1)
        before = reads(rig)
        rig.run(0.25)
        assert reads(rig) - before == queries
