"""A tree that is filled in from another query's must be the one that parsing gives."""

import random

import pytest

from promlake.query.promql import parser
from promlake.query.promql.lexer import ParseError
from promlake.query.promql.nodes import walk

TEMPLATES = [
    'sum by (a) (rate(m{a="@",b!="@"}[1m])) / on (a) topk(2, -n{a=~"@"} offset 1m)',
    'max_over_time((m{\n  a!~"@"} > 1)[5m:])\n+ {a=~"@"}',
    'label_replace(m{a="@"}, "b", "c="@", "d", "e")',
    'label_join(m{a="@"}, "b", "=", "@")',
    """m{a='x="@"', b=`="@"`} # c="@"\n or n{"a"="@"}""",
    'm{é="@"} or m{a="é", b="@"}',
]
VALUES = [
    "abcd",
    "a-12",
    "a|bc",
    "abc|",
    "(ab)",
    "(ab|",
    r"a\\.",
    r"\x61",
    "a.*b",
    'a"+"',
    "a\nbc",
    "ab",
    "é12",
    "a.12",
    "(?i)",
    r"(?i)\\Qa.b\\E",
    r"(?i)\\Q.-/\\E",
    r"(?i)\\Qa\\E(\\E",
    r"\\Q\\E",
]


def outcome(text):
    try:
        tree = parser.parse(text)
    except ParseError as error:
        return str(error)
    return tree, [(node.position, node.height, node.calls, node.is_timeless) for node in walk(tree)]


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_values_give_the_tree_or_the_error_of_a_parse(template, monkeypatch):
    rng, (first, *rest) = random.Random(1), template.split("@")
    for _ in range(100):
        text = first + "".join(rng.choice(VALUES[: rng.choice([2, None])]) + part for part in rest)
        filled = outcome(text)
        with monkeypatch.context() as patch:
            patch.setattr(parser, "_REMEMBERED_CHARACTERS", 0)
            assert filled == outcome(text)


def test_a_bare_selector_is_filled_in_alike_and_apart_from_queries(monkeypatch):
    texts = [f'm{{a="{first}",b=~"{second}"}}' for first in VALUES[:2] for second in VALUES[:5]]
    filled = list(map(parser.parse_selector, texts))
    parser.parse('m{a="abcd"} offset 1m')
    with pytest.raises(ParseError):
        parser.parse_selector('m{a="abcd"} offset 1m')
    monkeypatch.setattr(parser, "_REMEMBERED_CHARACTERS", 0)
    assert filled == list(map(parser.parse_selector, texts))


def test_another_node_needs_no_parse(monkeypatch):
    parser.parse(r'rate(m{node="gpu-01",instance=~"10\\.1:80"}[1m])')
    monkeypatch.delattr(parser, "Lexer")
    tree = parser.parse(r'rate(m{node="gpu-02",instance=~"10\\.2:80"}[1m])')
    pairs = [matcher.pair for matcher in tree.args[0].selector.matchers]
    assert pairs == [("node", "gpu-02"), ("instance", "10.2:80"), ("__name__", "m")]


@pytest.mark.parametrize("pattern", ["10.0.0.%d:80", r"(?i)\\Qgpu.%d\\E"])
def test_nor_does_one_whose_name_is_a_pattern(monkeypatch, pattern):
    parser.parse(f'm{{node=~"{pattern % 1}"}}')
    monkeypatch.delattr(parser, "Lexer")
    matcher = parser.parse(f'm{{node=~"{pattern % 2}"}}').matchers[0]
    assert matcher.value == (pattern % 2).replace("\\\\", "\\")
    assert matcher.matches("10.0.0.2:80") != matcher.matches("GPU.2")
