"""A real Prometheus accepts, refuses, formats and reads the same queries."""

import json
import random
import re
import unicodedata

import pytest
from hypothesis import assume, given, settings

from promlake.query.promql.json_tree import to_json_tree
from promlake.query.promql.lexer import ParseError
from promlake.query.promql.nodes import Binary, walk
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import pretty
from tests.differential.dashboards import filled_in
from tests.differential.queries import OLDER_FUNCTIONS, QueryMaker
from tests.differential.sides import PROMETHEUS_FEATURES
from tests.query.promql import grammar
from tests.support.peers import Prometheus
from tests.support.requirements import require_shared

MISTAKES = r"""
rate(a[5m] ¦ sum(a ¦ a[5m ¦ a{b="c" ¦ a{b="c ¦ `a ¦ a[ ¦ a[] ¦ a[1m 1m] ¦ a[1m:1m 1m] ¦ a] ¦ a + ¦ a b ¦ a = b
a =~ b ¦ a ! b ¦ a{b} ¦ a{b=c} ¦ a{b=="c"} ¦ a{b="c" d="e"} ¦ a{,} ¦ a{1="b"} ¦ a{b!"c"} ¦ a{{ ¦ a{b.c="d"}
"\." ¦ a{b=~"\d"} ¦ é ¦ $a ¦ a[$__rate_interval] ¦ a[0] ¦ a[-1m] ¦ a[1/0] ¦ a[1%0] ¦ a[1.5m]
a[1m1h] ¦ a[1hs] ¦ a[300y] ¦ a[1e10] ¦ 5m3 ¦ (a)[5m] ¦ a[5m][5m] ¦ a[5m:][5m:] ¦ 1[5m:] ¦ a offset 1m[5m]
a @ 1[5m] ¦ sum(a) offset 1m ¦ sum(a) @ 1 ¦ a offset b ¦ a offset 1m offset 1m ¦ a @ 1 @ start() ¦ a @ b
a @ start ¦ a @ Inf ¦ a @ NaN ¦ a @ 1e30 ¦ {} ¦ {a=~".*"} ¦ a{"b"} ¦ on ¦ bool(a) ¦ sum() ¦ sum(a, b)
topk(a) ¦ topk(a, b) ¦ sum(a[1m]) ¦ count_values(1, a) ¦ sum(a,) ¦ sum by a (b) ¦ sum by (a b) (c)
sum by (a) ¦ sum by (1) (a) ¦ sum by ("") (a) ¦ sum by (without) (a) ¦ sum by (a) (b) by (c) ¦ Rate(a[1m])
holt_winters(a[1m], 1, 1) ¦ a:b(c) ¦ rate(a) ¦ abs(1) ¦ abs() ¦ time(1) ¦ round(a, 1, 2) ¦ round()
label_join(a, "b") ¦ label_join(a, "b", "c", 1) ¦ info(a, b) ¦ 1 > 2 ¦ a + bool b ¦ 1 and a
a and on (b) group_left c ¦ a + on (b) group_left (b) c ¦ a + on (b) 1 ¦ a[1m] + 1 ¦ 1 + "a" ¦ -a[1m] ¦ -"a"
a + group_left b ¦ a + on b ¦ a "some long string" ¦ a 1 ¦ a 5m ¦ a b:c ¦ a sum ¦ a by ¦ * a ¦ a end
"""
NEWER_FIELDS = ("anchored", "smoothed", "fillValues", "rangeExpr", "stepExpr", "offsetExpr")
ESCAPED_CHARACTER = re.compile(r"\\u([0-9a-f]{4})|\\U(00(?:0[0-9a-f]|10)[0-9a-f]{4})")
PIECES = re.compile(r'"[^"]*"|[\w.]+|[=!<>~]+|\S')
SPARE_PIECES = PIECES.findall(
    "( ) [ ] { } , : - ^ == = @ by on bool offset group_left and sum start a 1 5m Inf " + '"a"'
)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), PROMETHEUS_FEATURES) as prometheus:
        yield lambda endpoint, query: prometheus.post(f"/api/v1/{endpoint}", data={"query": query}).json()


def as_in_3_5(tree):
    """Without the fields that Prometheus has since added."""
    if isinstance(tree, dict):
        return {name: as_in_3_5(value) for name, value in tree.items() if name not in NEWER_FIELDS}
    return list(map(as_in_3_5, tree)) if isinstance(tree, list) else tree


def in_older_words(message):
    """Since 3.6, these name `step()` and `range()` too."""
    message = message.replace("subquery or range selector", "subquery selector")
    return re.sub(r"number, duration, step\(\), (or )?range\(\),?", "number or duration", message)


def is_misprinted(expr):
    """Prometheus leaves quotes off the labels of a join, and drops a `group_left` after `ignoring ()`."""
    matchings = [node.matching for node in walk(expr) if isinstance(node, Binary) and node.matching]
    return any(
        not all(name.isascii() and name.isidentifier() for name in matching.labels + matching.include)
        or (
            "one" in matching.cardinality
            and "many" in matching.cardinality
            and not matching.on
            and not matching.labels
        )
        for matching in matchings
    )


def check_same_reading(ask, query):
    expr = parse(query)
    if not is_misprinted(expr):
        assert pretty(expr) == ask("format_query", query).get("data")
    assert as_in_3_5(to_json_tree(expr)) == ask("parse_query", query).get("data")


@settings(max_examples=300)
@given(query=grammar.queries.filter(lambda query: query.isascii() or query.isprintable()))
def test_every_spelling(ask, query):
    # Go and Python print a character differently if only one's version of Unicode has it.
    escaped = [chr(int(short or long, 16)) for short, long in ESCAPED_CHARACTER.findall(pretty(parse(query)))]
    assume(all(unicodedata.category(character) != "Cn" for character in escaped))
    check_same_reading(ask, query)


def test_dashboard_queries(ask):
    for entry in json.loads(require_shared("dashboards/queries.json").read_text()):
        check_same_reading(ask, filled_in(0, entry["expr"]).expr)


def test_every_signature(ask):
    examples = {"scalar": "1", "vector": '{a="b"}', "matrix": "a[1m]", "string": '"a"'}
    for name, signature in OLDER_FUNCTIONS.items():
        check_same_reading(ask, f"{name}({', '.join(examples[kind] for kind in signature.arg_types)})")


def test_mistakes_get_the_same_message(ask):
    ours, theirs = {}, {}
    for query in re.split(" ¦ |\n", MISTAKES.strip()):
        with pytest.raises(ParseError) as refusal:
            parse(query)
        ours[query] = in_older_words(f'invalid parameter "query": {refusal.value}')
        theirs[query] = ask("format_query", query).get("error")
    assert ours == theirs


def test_damaged_queries_get_the_same_verdict(ask):
    rng = random.Random(1)
    maker, accepted = QueryMaker(rng), 0
    for _ in range(3000):
        pieces = PIECES.findall(maker.query())
        place = rng.randrange(len(pieces))
        pieces[place : place + rng.randrange(2)] = rng.sample(SPARE_PIECES, rng.randrange(2))
        query = " ".join(pieces)
        try:
            parse(query)
        except ParseError as refusal:
            # Within brackets, Prometheus reads any letter as a colon.
            if "expected ':'" not in refusal.reason:
                assert ask("query", query).get("errorType") == "bad_data", f"{query}: {refusal}"
        else:
            check_same_reading(ask, query)
            accepted += 1
    assert 500 < accepted < 2500
