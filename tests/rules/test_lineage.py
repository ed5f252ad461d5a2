import pytest

from promlake.query.promql.parser import parse
from promlake.rules.lineage import Bound, bound_of, uses_of


@pytest.mark.parametrize(
    ("query", "is_sure"),
    [
        ("up == 0", True),
        ("rate(errors[5m]) / rate(requests[5m]) > 0.1", True),
        ("sum(rate(errors[5m])) * 60 > 5", True),
        ("5 < count(up == 0)", True),
        ("min(free) < 5 or max(used) > 5", True),
        ("hot and on (node) busy", True),
        ("sum(power) < 5", False),
        ("-sum(power) > 5", False),
        ("count(up) == 3", False),
        ("avg(temperature) > 80", False),
        ("sum(errors) / sum(requests) > 0.1", False),
        ("absent(up)", False),
        ("hot unless drained", False),
        ("(power or vector(0)) < 5", False),
        ("power > scalar(limit)", False),
        ("topk(1, power)", False),
        ("requested - fill_right(0) running > 0", False),
    ],
)
def test_whether_an_alert_stays_true_whatever_series_are_added(query, is_sure):
    assert (bound_of(parse(query), lambda _: Bound.EXACT) is not Bound.UNKNOWN) == is_sure


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("rate(x[5m]) > 1", ["gpu le node"]),
        ("sum by (node, gpu) (max without (gpu) (x))", ["node"]),
        ("x * on (node) group_left (gpu) y", ["le node", "node"]),
        ("x unless ignoring (gpu) y", ["gpu le node", "le node"]),
        ("x or on (node) y", ["node", "gpu le node"]),
        ("x * on (node) group_left fill(0) y", ["node", "node"]),
        ('histogram_quantiles(x, "node", 0.5)', ["gpu"]),
        ("x > scalar(y)", ["gpu le node", ""]),
        ('label_replace(histogram_quantile(0.9, x), "node", "a", "b", "")', ["gpu"]),
    ],
)
def test_which_labels_tie_a_series_to_the_results_that_it_feeds(query, kept):
    links = [use.shared for use in uses_of(parse(query))]
    assert [" ".join(filter(shared.keeps, ["__name__", "gpu", "le", "node"])) for shared in links] == kept
