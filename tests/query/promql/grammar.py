"""Hypothesis strategies for valid queries, in every spelling that Prometheus 3.5.3 knows."""

from hypothesis import strategies as st

from promlake.query.promql.functions import AGGREGATIONS, FUNCTIONS, ValueType
from promlake.query.promql.literals import quote
from promlake.query.promql.nodes import ARITHMETIC_OPERATORS, COMPARISON_OPERATORS, SET_OPERATORS
from tests.differential.queries import OLDER_FUNCTIONS


def words(text):
    return st.sampled_from(text.split())


def joined(*parts):
    """The parts in order; a strategy among them is drawn from."""
    return st.tuples(*(st.just(part) if isinstance(part, str) else part for part in parts)).map("".join)


def optional(part):
    return st.just("") | part


def listed(part):
    return st.lists(part, max_size=3).map(", ".join)


blanks = st.sampled_from([" ", "  ", "\n", "\t", " # a comment\n"])
texts = st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=8)
strings = (
    texts.map(quote)
    | texts.map(lambda text: quote(text, "'"))
    | texts.map(lambda text: "`" + text.replace("`", "") + "`")
    | words(r""" "\303\251\xc3\xa9\u00e9\U0001F600" "\a\b\f\n\r\t\v\\u0041" 'a\'"' """)
)
durations = words("5m 1h30m 1ms 90s 1y2w3d4h5m6s7ms 14d 8d")
numbers = (
    words("0 1 .5 5. 1e3 1E-7 0x1F 0Xa_b 017 089 1_000.0_1 Inf nan")
    | durations
    | st.floats(0, allow_infinity=False).map(abs).map(repr)
)
lengths = st.recursive(
    durations | words("30 1.5 1.001"),
    lambda inner: joined("(", inner, words("+ /2+ *1.5+ %7+"), inner, ")"),
    max_leaves=3,
)
label_names = words("job a_1 le by on sum offset start bool atan2 group_left") | words('"a.b" "é" `job`')
label_lists = joined("(", listed(label_names), ")")
matchers = joined(label_names, words("= !="), strings) | joined(
    label_names, words("=~ !~"), words(r'"a|b" ".*" `\d+\.x` "(?i)a" `\Qa.b\E`')
)
selectors = st.one_of(
    joined(
        words("up a:b :c Sum offset by without and start end"), optional(joined("{", listed(matchers), "}"))
    ),
    joined("{", words('"a.b" job="a" __name__=~".+"'), ",", listed(matchers), "}"),
)
offsets = joined(" offset ", words("+ -") | st.just(""), durations | words("0 1.5"))
ats = joined(" @ ", words("0 -1.5 +1e9 1.0005 1h start() END()"))
modifiers = st.just("") | offsets | ats | joined(offsets, ats) | joined(ats, offsets)
operators = st.sampled_from(sorted(ARITHMETIC_OPERATORS)) | st.sampled_from(sorted(COMPARISON_OPERATORS)).map(
    lambda op: op + " bool"
)
matching = joined(words("on ignoring ON"), label_lists)


def of_type(value_type):
    return st.deferred(lambda: _BY_TYPE[value_type])


def calls(returns):
    def call(name):
        return st.tuples(*map(of_type, FUNCTIONS[name].arg_types)).map(
            lambda args: f"{name}({', '.join(args)})"
        )

    return st.sampled_from(
        [n for n, f in OLDER_FUNCTIONS.items() if f.returns is returns and n != "info"]
    ).flatmap(call)


def aggregation(op):
    grouping = optional(joined(words("by without BY"), label_lists))
    body = joined("(", joined(of_type(AGGREGATIONS[op]), ",") if AGGREGATIONS[op] else "", vectors, ")")
    return joined(op, blanks, grouping, body) | joined(op.upper(), body, grouping)


def binary(lhs, operator, rhs):
    return joined("(", lhs, blanks, operator, blanks, rhs, ")")


scalars, vectors, matrices = map(of_type, (ValueType.SCALAR, ValueType.VECTOR, ValueType.MATRIX))
_BY_TYPE = {
    ValueType.STRING: strings,
    ValueType.SCALAR: st.one_of(
        numbers,
        joined(words("- + --"), numbers),
        calls(ValueType.SCALAR),
        binary(scalars, operators, scalars),
    ),
    ValueType.MATRIX: joined(selectors, "[", lengths, "]", modifiers)
    | joined("(", vectors, ")[", lengths, ":", optional(lengths), "]", modifiers),
    ValueType.VECTOR: st.one_of(
        selectors,
        joined(selectors, modifiers),
        joined("-", vectors),
        calls(ValueType.VECTOR),
        st.sampled_from(sorted(AGGREGATIONS)).flatmap(aggregation),
        binary(vectors, operators | words("> =="), scalars),
        binary(vectors, joined(st.sampled_from(sorted(SET_OPERATORS)), " ", optional(matching)), vectors),
        binary(
            vectors,
            joined(operators, " ", matching, optional(words("group_left() group_right(x,)"))),
            vectors,
        ),
    ),
}
queries = vectors | scalars | matrices | strings
