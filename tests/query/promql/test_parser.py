import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promlake.model.matchers import Matcher, MatchOp
from promlake.query.promql import parser
from promlake.query.promql.json_tree import to_json_tree
from promlake.query.promql.lexer import MAX_QUERY_BYTES, MAX_TOKENS, ParseError
from promlake.query.promql.literals import quote
from promlake.query.promql.nodes import MAX_DEPTH, Binary, Call, Unary, VectorSelector, walk
from promlake.query.promql.parser import parse, parse_selector
from promlake.query.promql.printer import pretty, to_text
from tests.query.promql import grammar


def meaning(expr):
    """The tree, whatever the order of its matchers."""

    def tidy(part):
        if isinstance(part, list):
            return list(map(tidy, part))
        if isinstance(part, dict):
            return {
                key: sorted(map(str, value)) if key == "matchers" else tidy(value)
                for key, value in part.items()
            }
        return part

    return tidy(to_json_tree(expr))


@settings(max_examples=300)
@given(grammar.queries)
def test_printed_queries_read_back_the_same(query):
    expr = parse(query)
    for text in (to_text(expr), pretty(expr)):
        assert meaning(parse(text)) == meaning(expr)
        assert to_text(parse(text)) == to_text(expr)


@given(st.binary(max_size=12))
def test_any_bytes_survive_quoting(data):
    text = data.decode(errors="surrogateescape").replace("\ufffd", "")
    assert parse(quote(text)).value == text


@settings(max_examples=500)
@given(st.text("a1e_x.:m(){}[]\"'`\\=~!,@-^# \né\0\udc80", max_size=12) | st.text(max_size=6))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ParseError):
        assert to_text(parse(text))


def grouped(expr):
    match expr:
        case Binary():
            return f"({grouped(expr.lhs)} {expr.op} {grouped(expr.rhs)})"
        case Unary():
            return f"({expr.op}{grouped(expr.expr)})"
    return to_text(expr)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("a or b and c == d + e * f ^ g", "(a or (b and (c == (d + (e * (f ^ g))))))"),
        ("a - b - c", "((a - b) - c)"),
        ("a ^ b ^ c", "(a ^ (b ^ c))"),
        ("-2 ^ 2", "(-(2 ^ 2))"),
        ("-a * b", "((-a) * b)"),
        ("a ^ -b * c", "((a ^ (-b)) * c)"),
        ("a ATAN2 b % c UNLESS d", "(((a atan2 b) % c) unless d)"),
        ("a offset -2 ^ 2", "(a offset -2s ^ 2)"),
        ("or or or", "(or or or)"),
    ],
)
def test_precedence(query, expected):
    assert grouped(parse(query)) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0x1F", 31),
        ("017", 15),
        ("089", 89),
        ("1_0.5e1", 105),
        ("-1h30m", -5400),
        ("1ms", 0.001),
        ("-inf", -math.inf),
    ],
)
def test_numbers(text, value):
    assert parse(text).value == value


@pytest.mark.parametrize(
    ("text", "milliseconds"),
    [("1.5", 1500), ("1.001", 1001), ("1s1ms", 1001), ("-5m + 35m", 1_800_000), ("-2^2 + 2^3^2 % 500", 8000)],
)
def test_durations(text, milliseconds):
    assert parse(f"a[{text}]").range_ms == parse(f"a[1m:{text}]").step_ms == milliseconds
    assert parse(f"a offset -({text})").offset_ms == -milliseconds


@pytest.mark.parametrize("text", ["1 - 2", "1 / (1 - 1)", "9 ^ 999", "(-1) ^ 0.5", "200y * 2", "0.0001"])
def test_duration_arithmetic_must_give_a_length(text):
    with pytest.raises(ParseError, match=r"greater than 0|at least 1ms|division by zero|out of range"):
        parse(f"a[{text}]")


@pytest.mark.parametrize(
    "query",
    [
        'a + on ("b.c") group_left ("without") d',
        "a + ignoring () group_left (b) c",
        "a[(-2) ^ 2] offset (1 + 2)",
        "1s1ms",
    ],
)
def test_printing_keeps_what_prometheus_loses(query):
    assert to_text(parse(query)) == query


@pytest.mark.parametrize(
    ("query", "text"),
    [
        (
            "a[MAX_OF(step(),5s)*2:range()/10] offset -step()",
            "a[max_of(step(), 5s) * 2:range() / 10] offset -step()",
        ),
        ("rate(a[5m] offset 1m SMOOTHED)", "rate(a[5m] smoothed offset 1m)"),
        ("a anchored @ 1", "a @ 1.000 anchored"),
        (
            "a+on(b)group_left fill_right(1) fill_left(-1e6)b",
            "a + on (b) group_left () fill_left (-1e+06) fill_right (1) b",
        ),
        ("fill+fill_left(0) fill_right(0) fill", "fill + fill (0) fill"),
        ("smoothed>/step</end()-start()", "smoothed >/ step </ end() - start()"),
        ("a offset (1m+1m) @ 1 * 2", "(a @ 1.000 offset (1m + 1m)) * 2"),
        ("a offset (1m) * 2", "a offset (1m * 2)"),
    ],
)
def test_newer_syntax_is_printed(query, text):
    assert to_text(parse(query)) == to_text(parse(text)) == text


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("a[5m:] anchored", "anchored modifier is not supported for subqueries"),
        ("1 smoothed", "smoothed modifier not implemented"),
        ("a[5m] anchored smoothed", "cannot be used together"),
        ("a + fill(0) 1", "only allowed between instant vectors"),
        ("a or fill(0) b", "not allowed for set operators"),
        ("a + fill(0) fill_left(1) b", 'unexpected identifier "fill_left"'),
        ("a + fill(b) b", "in fill, expected number"),
        ("1 </ 2", "not allowed for Scalar operations"),
        ("a </ bool 2", "bool modifier can only be used on comparison operators"),
        ("a[min_of(1m)]", "unexpected"),
        ("a offset step() [1m]", "no offset modifiers allowed before range"),
        (f'histogram_quantiles(a, "q"{", 1" * 11})', "at most 12 argument"),
    ],
)
def test_newer_syntax_is_checked(query, reason):
    with pytest.raises(ParseError, match=reason):
        parse(query)


def test_the_tree_shows_newer_syntax():
    tree = to_json_tree(parse("rate(a[(step() * 2)] anchored) / fill_left(NaN) fill_right(1) b"))
    assert tree["matching"]["fillValues"] == {"lhs": "NaN", "rhs": 1.0}
    selector = tree["lhs"]["args"][0]
    assert (selector["anchored"], selector["smoothed"], selector["range"]) == (True, False, 0)
    assert selector["rangeExpr"] == {
        "type": "durationExpr",
        "op": "*",
        "lhs": {"type": "durationExpr", "op": "step", "lhs": None, "rhs": None, "wrapped": False},
        "rhs": {"type": "numberLiteral", "val": "2", "duration": False},
        "wrapped": True,
    }


def test_positions_count_lines_and_bytes():
    expr = parse('a{b="é"} + # Why.\n  abs({d=`\n`} == c)')
    assert [node.position for node in walk(expr) if isinstance(node, Call | VectorSelector)] == [
        (1, 1),
        (2, 3),
        (2, 7),
        (3, 7),
    ]
    with pytest.raises(ParseError, match=r"^1:11: parse error: unexpected identifier \"c\"$"):
        parse('a{b="é"} c')


def test_a_selector_stands_alone():
    assert parse_selector('{a=~".*"}') == (Matcher("a", MatchOp.REGEX, ".*"),)
    assert parse_selector("sum") == parse_selector('{"sum"}') == (Matcher("__name__", MatchOp.EQUAL, "sum"),)
    for text in ("", "a[5m]", "a offset 1m", "sum(a)", "(a)", "1"):
        with pytest.raises(ParseError, match="unexpected"):
            parse_selector(text)


NESTED = {
    "parentheses": lambda levels: "(" * levels + "a" + ")" * levels,
    "signs": lambda levels: "-" * levels + "a",
    "calls": lambda levels: "abs(" * levels + "a" + ")" * levels,
    "aggregations": lambda levels: "sum(" * levels + "a" + ")" * levels,
    "left chain": lambda levels: "a" + " or a" * levels,
    "right chain": lambda levels: "a" + " ^ a" * levels,
    "scalar chain": lambda levels: "1" + " + 1" * levels,
    "duration parentheses": lambda levels: "a[" + "(" * levels + "1" + ")" * levels + "]",
    "duration chain": lambda levels: "a[1" + " + 1" * levels + "]",
}


@pytest.mark.parametrize("nested", NESTED.values(), ids=NESTED)
def test_depth_is_limited(nested):
    deepest = parse(nested(MAX_DEPTH - 1))
    assert parse(pretty(deepest)) == deepest
    assert hash(deepest) == hash(parse(to_text(deepest)))
    for levels in (MAX_DEPTH + 1, 50_000):
        with pytest.raises(ParseError, match=f"more than {MAX_DEPTH} levels deep"):
            parse(nested(levels))


def test_chains_within_chains_add_up():
    with pytest.raises(ParseError, match="levels deep"):
        parse("(" * 20 + "a" + (" + a" * 20 + ")") * 20)
    assert parse(" or ".join(["(" + " or ".join("a" * 100) + ")"] * 100)).height == 200


def test_size_is_limited():
    with pytest.raises(ParseError, match=f"longer than {MAX_QUERY_BYTES} bytes"):
        parse(quote("é" * (MAX_QUERY_BYTES // 2)))
    with pytest.raises(ParseError, match=f"more than {MAX_TOKENS} names"):
        parse("sum by (" + "a," * MAX_TOKENS + ") (b)")


def test_time_spent_on_patterns_is_limited(monkeypatch):
    monkeypatch.setattr(parser, "MAX_MATCHER_CPU_SECONDS", 0)
    with pytest.raises(ParseError, match="use fewer or simpler ones"):
        parse("a{" + ",".join(f'b=~"[a-z]{{{count}}}"' for count in range(500)) + "}")


def test_errors_do_not_repeat_a_huge_input():
    for query in (
        "a " + "b" * 100_000,
        "b" * 100_000 + "()",
        "9" * 100_000,
        "0" + "7" * 100_000,
        "1" * 100_000 + "x",
    ):
        with pytest.raises(ParseError) as refusal:
            parse(query)
        assert len(str(refusal.value)) < 300


def test_a_variable_of_every_node():
    nodes = [f"gpu-node-{number:05d}.cluster.example.com:9400" for number in range(7500)]
    query = 'up{instance=~"(' + "|".join(node.replace(".", r"\\.") for node in nodes) + ')"}'
    expr = parse(query)
    assert len(query) > 300_000
    assert expr.matchers[0].literals.to_pylist() == nodes
    assert to_text(expr) == query
