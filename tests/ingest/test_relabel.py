"""Relabel rules, against what a real Prometheus sends under the same write_relabel_configs."""

import random
import time

import pytest
from pydantic import ValidationError

from promlake.ingest import relabel_cache
from promlake.ingest.relabel_cache import Relabeller
from promlake.ingest.settings import IngestSettings, RelabelRule
from tests.ingest.decoding import decode, rows_of
from tests.support.peers import Prometheus
from tests.support.remote_write import write
from tests.support.waiting import wait_for

CASES = [
    [{"action": "keep", "source_labels": ["a", "b"], "regex": "x.*;.*|;"}],
    [{"action": "Drop", "source_labels": ["__name__", "a"], "separator": "/", "regex": "m1/.+"}],
    [{"action": "keepequal", "source_labels": ["a"], "target_label": "b"}],
    [{"action": "dropequal", "source_labels": ["a"], "target_label": "b"}],
    [{"action": "hashmod", "source_labels": ["a", "id"], "target_label": "shard", "modulus": 1000}],
    [{"action": "lowercase", "source_labels": ["a", "b"], "target_label": "b"}],
    [{"action": "uppercase", "source_labels": ["a"], "target_label": "up"}],
    [{"action": "labeldrop", "regex": "k8s_.*|b"}],
    [{"action": "labelkeep", "regex": "__name__|id|a"}],
    [{"action": "labelmap", "regex": "k8s_(.+)"}],
    [{"action": "labelmap", "regex": "k8s_.+|a", "replacement": "merged"}],
    [{"target_label": "constant", "replacement": "yes"}, {"target_label": "a", "replacement": ""}],
    [{"source_labels": ["a"], "target_label": "b"}],
    [{"source_labels": ["a"], "regex": "(.+):(\\d+)", "target_label": "a", "replacement": "$2-${1}x$1x$$$"}],
    [{"source_labels": ["a"], "regex": "(?P<first>.)([(]|\\()?(?:.*)", "target_label": "l_${first}"}],
    [{"source_labels": ["a"], "regex": "(x)?(.*)", "target_label": "$1", "replacement": "<$0|$2|$7>"}],
    [{"source_labels": ["a"], "regex": "(?i)X.Y", "target_label": "__name__", "replacement": "renamed"}],
    [
        {"action": "labelmap", "regex": "k8s_(.+)"},
        {"action": "labeldrop", "regex": "k8s_.+"},
        {"source_labels": ["b", "a"], "target_label": "both"},
        {"action": "drop", "source_labels": ["both"], "regex": ";.*"},
    ],
]


def label_sets():
    rng = random.Random(7)
    values = ["x", "x\ny", "node:9100", "Größe", "y(z", "a;b", "", ""]
    sets = [{name: rng.choice(values) for name in ("a", "b", "k8s_b", "k8s_pod")} for _ in range(60)]
    return [
        {name: value for name, value in labels.items() if value} | {"__name__": f"m{i % 2}", "id": str(i)}
        for i, labels in enumerate(sets)
    ]


def relabelled(relabeller, series, minute=0):
    request = decode([(labels, [(1, 1.0)]) for labels in series])
    relabeller.apply(request, minute * 60_000)
    return request


def in_order(series):
    return sorted(sorted(labels.items()) for labels in series)


def test_every_action_agrees_with_prometheus(tmp_path):
    with Prometheus(tmp_path / "receiver") as receiver:
        queues = [
            {
                "url": receiver.write_url,
                "queue_config": {"batch_send_deadline": "100ms"},
                "write_relabel_configs": [*rules, {"target_label": "case", "replacement": str(number)}],
            }
            for number, rules in enumerate(CASES)
        ]
        expected = [
            in_order(labels for labels, _, _ in rows_of(relabelled(Relabeller(settings), label_sets())))
            for settings in (IngestSettings(write_relabel_configs=rules) for rules in CASES)
        ]
        with Prometheus(tmp_path / "sender", config={"remote_write": queues}) as sender:

            def received():
                # A queue sends only samples newer than its own start, so keep writing.
                write(sender.url, [(labels, [(int(time.time() * 1000), 1.0)]) for labels in label_sets()])
                series = receiver.api("series", {"match[]": '{case!=""}'})
                return series if len({labels["case"] for labels in series}) == len(CASES) else None

            wait_for(received)
        series = receiver.api("series", {"match[]": '{case!=""}'})
    for number, rules in enumerate(CASES):
        theirs = [
            {n: v for n, v in one.items() if n != "case"} for one in series if one["case"] == str(number)
        ]
        assert expected[number] == in_order(theirs), rules
        assert expected[number] != in_order(label_sets()), "the case must change something"


RULES = [{"action": "drop", "source_labels": ["id"], "regex": ".*0"}, {"action": "labeldrop", "regex": "pod"}]


def numbered(first, end):
    return [{"__name__": "m", "id": str(i), "pod": "p"} for i in range(first, end)]


@pytest.fixture
def evaluated(monkeypatch):
    """How many series the rules were run on, each time."""
    evaluated, relabel = [], relabel_cache.relabel
    monkeypatch.setattr(
        relabel_cache, "relabel", lambda rows, rules: evaluated.append(len(rows)) or relabel(rows, rules)
    )
    return evaluated


def test_rules_run_once_for_a_series(evaluated):
    relabeller = Relabeller(IngestSettings(write_relabel_configs=RULES))
    first, second = relabelled(relabeller, numbered(0, 100)), relabelled(relabeller, numbered(50, 120))
    assert evaluated == [100, 20]
    assert (first.discarded_by_reason, second.discarded_by_reason) == ({"relabel": 10}, {"relabel": 7})
    assert [row[0] for row in rows_of(second)] == [
        {"__name__": "m", "id": str(i)} for i in range(50, 120) if i % 10
    ]


def test_a_full_cache_keeps_what_is_in_use_and_forgets_the_rest(evaluated):
    relabeller = Relabeller(IngestSettings(write_relabel_configs=RULES, relabel_cache_size="1MiB"))
    first, second = numbered(0, 20_000), numbered(20_000, 30_000)
    for series, minute in [(first, 0), (second, 1), (first, 2), (second, 3), (second, 20), (second, 21)]:
        assert relabelled(relabeller, series, minute).point_count == len(series) * 9 // 10
    left_out = 30_000 - 2**20 // 32 * 3 // 4
    assert evaluated == [20_000, 10_000, left_out, left_out]


def test_a_series_left_without_a_name_is_refused_every_time():
    relabeller = Relabeller(IngestSettings(write_relabel_configs=[{"action": "labelkeep", "regex": "id"}]))
    for _ in range(2):
        request = relabelled(relabeller, numbered(0, 3))
        assert request.point_count == 0
        assert "write_relabel_configs" in request.refusals[0].message


@pytest.mark.parametrize(
    ("rule", "explanation"),
    [
        ({"action": "replace"}, "needs a target_label"),
        ({"action": "hashmod", "target_label": "a"}, "modulus"),
        ({"action": "labeldrop", "source_labels": ["a"]}, "does not use source_labels"),
        ({"action": "drop", "regex": "(?=a)"}, "RE2"),
        ({"action": "remove"}, "labeldrop"),
    ],
)
def test_a_mistaken_rule_is_explained(rule, explanation):
    with pytest.raises(ValidationError, match=explanation):
        RelabelRule(**rule)
