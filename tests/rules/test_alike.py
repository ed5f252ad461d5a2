"""Random templates, filled in at random: the merged query must give each member exactly what its own does."""

import random
import re

import pytest

from promlake.common.errors import ExecutionError
from promlake.query.engine.grid import Grid
from promlake.query.meter import Meter
from promlake.query.promql.nodes import MAX_DEPTH, MEMBER_LABEL
from promlake.query.promql.parser import parse
from promlake.rules.alike import can_merge, merged, shared_template, template_of
from tests.rules.rig import START_MS, Rig
from tests.support.remote_write import Histogram

FILLINGS = {
    "N": ['"a"', '"b.c"', '"(d)"', '"absent"'],
    "G": ['"0"', '"1"', '"2"'],
    "C": ["0", "(-0)", "50", "0.1", "(14.4 * 2)", "(-3)", "NaN", "Inf", "1m"],
}
LEAVES = [
    "heat{node=N}",
    "work{gpu=G,node=N}",
    'heat{node=N,gpu!="0"} offset 15s',
    "work",
    "{node=N,gpu=G}",
    "rate(work{node=N}[1m])",
    "last_over_time((heat{gpu=G}[1m]))",
    "quantile_over_time(0.3, heat{node=N,gpu=G}[1m])",
    "timestamp(work{node=N})",
    "histogram_count(rate(sizes{node=N}[1m]) * C)",
    "histogram_quantile(0.5, sum(sizes{gpu=G}))",
    "topk(2, heat)",
    "absent(none)",
    "vector(1)",
    "hour()",
]
BRANCHES = [
    "sum(V)",
    "avg by (gpu) (V)",
    "stddev without (node) (V)",
    "quantile by (node) (0.7, V)",
    'count_values("value", V)',
    "(V > C)",
    "(C <= V)",
    "(V != bool C)",
    "(C / V)",
    "(V % C)",
    "(time() - V)",
    "(V * scalar(sum(heat)))",
    "(-V)",
    "(V + V)",
    "(V / on () group_left sum(V))",
    "(max by (gpu) (V) - on (gpu) group_right () V)",
    "(V or V)",
    "(V and on (node) V)",
    "(V unless ignoring (gpu) V)",
    "clamp_max(V, 60)",
    "sort_desc(V)",
    "timestamp(V)",
    "sum_over_time((V)[1m:15s])",
    'label_replace(V, "node", "x$1", "gpu", "(.*)")',
]
TIME_MS = START_MS + 100_000


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rng, times_ms = random.Random(0), range(START_MS, TIME_MS, 15_000)
    with Rig(tmp_path_factory.mktemp("alike")) as rig:
        for labels in ({"node": node, "gpu": gpu} for gpu in "012" for node in ("(d)", "a", "b.c")):
            for metric in rng.sample(["heat", "work"], rng.choice([1, 2, 2])):
                rig.write([(labels | {"__name__": metric}, [(ms, rng.random() * 100) for ms in times_ms])])
            sizes = [
                (ms, Histogram(count=n, sum=n * rng.random(), zero_count=n)) for n, ms in enumerate(times_ms)
            ]
            rig.write([(labels | {"__name__": "sizes"}, sizes)])
        yield rig


def template(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    return re.sub("V", lambda _: template(rng, rng.randrange(depth)), rng.choice(BRANCHES))


def answer(rig, expr):
    with rig.store.reader() as reader:
        found = rig.reads.engine.prepare(reader, expr, Grid.instant(TIME_MS), Meter()).run().to_series()
    return sorted(
        (int(each.labels.pop(MEMBER_LABEL, 0)), sorted(each.labels.items()), repr(each.floats))
        for each in found
    )


@pytest.mark.parametrize("seed", range(4))
def test_each_member_gets_its_own_answer_bit_for_bit(rig, seed):
    rng, compared = random.Random(seed), 0
    for _ in range(80):
        text = template(rng, rng.randrange(4))
        texts = [re.sub(r"\b[NGC]\b", lambda found: rng.choice(FILLINGS[found[0]]), text) for _ in range(4)]
        exprs = list(map(parse, texts))
        assert all(map(can_merge, exprs)) and len(set(map(template_of, exprs))) == 1, texts
        try:
            together = answer(rig, merged(exprs))
        except ExecutionError:
            continue  # Each then runs alone.
        alone = [(number, *series[1:]) for number, expr in enumerate(exprs) for series in answer(rig, expr)]
        assert together == alone, texts
        compared += bool(alone)
    assert compared > 40


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a", "b"),
        ('a{x="1"}', 'a{x=""}'),
        ('a{x="1"}', 'a{x="1|2"}'),
        ('a{x!="1"}', 'a{x!="2"}'),
        ('a{x="1",x="2"}', 'a{x="2",x="2"}'),
        ('a{__unit__="s"}', 'a{__unit__="m"}'),
        ("rate(a[1m])", "rate(a[2m])"),
        ("clamp_min(a, 0)", "clamp_min(a, -0)"),
        ('absent(a{x="1"})', 'absent(a{x="2"})'),
        ("topk(1, a > 1)", "topk(1, a > 2)"),
        ("a > time() - 1", "a > time() - 2"),
        ('a / scalar(b{x="1"})', 'a / scalar(b{x="2"})'),
        ("a + vector(1)", "a + vector(2)"),
    ],
)
def test_what_else_differs_keeps_rules_apart(first, second):
    assert template_of(parse(first)) != template_of(parse(second))


@pytest.mark.parametrize("text", ["1", "a * step()", f"sum without ({MEMBER_LABEL}) (a)"])
def test_some_never_merge(text):
    assert not can_merge(parse(text))


@pytest.mark.parametrize(
    ("text", "are_aligned"), [('up{job="%s"} == 0', True), ('absent(up{job="%s"})', False), ("up_%s", False)]
)
def test_groups_run_at_the_same_times_only_if_that_lets_them_merge(text, are_aligned):
    first, second = (shared_template([parse(text % job)]) for job in "ab")
    assert first == second and (first is not None) == are_aligned


@pytest.mark.parametrize("form", ["{} + 1", "abs({})"])
def test_the_deepest_expression_can_be_merged(rig, form):
    text = "heat{node=N}"
    for _ in range(MAX_DEPTH - 1):
        text = form.format(text)
    exprs = [parse(text.replace("N", value)) for value in FILLINGS["N"]]
    assert len(set(map(template_of, exprs))) == 1
    assert answer(rig, merged(exprs))[0] == answer(rig, exprs[0])[0]
