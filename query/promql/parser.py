"""Reads PromQL as Prometheus 3.14 does, with its experimental functions and modifiers on."""

import math
import sys
from dataclasses import replace
from typing import cast

from promlake.common import work
from promlake.common.cache import Cache
from promlake.common.errors import BadInputError
from promlake.common.numbers import format_number
from promlake.common.units import MAX_TIME_MS, MIB
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp

from .durations import Duration, parse_offset, parse_range, parse_step
from .functions import AGGREGATIONS, FILL_MODIFIERS, FUNCTIONS, ValueType
from .lexer import KEYWORDS, Lexer, ParseError, Token, TokenKind, check_depth
from .literals import quote, unquote, valid_utf8
from .nodes import (
    COMPARISON_OPERATORS,
    MAX_DEPTH,
    SET_OPERATORS,
    TRIM_OPERATORS,
    Aggregate,
    At,
    Binary,
    Call,
    Cardinality,
    Edges,
    Expr,
    MatrixSelector,
    NumberLiteral,
    Paren,
    Position,
    StringLiteral,
    Subquery,
    Unary,
    VectorMatching,
    VectorSelector,
    walk,
)
from .shapes import Shape, split_values
from .typecheck import check_types

# A short pattern can be slow to compile, so no limit on length bounds this.
MAX_MATCHER_CPU_SECONDS = 2

# Room for this parser, and for whatever walks its deepest tree, to spend 16 frames on each level.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 16 * MAX_DEPTH + 1000))

_POWER = 6
_PRECEDENCE = {
    "or": 1,
    **dict.fromkeys(("and", "unless"), 2),
    **dict.fromkeys(COMPARISON_OPERATORS | TRIM_OPERATORS, 3),
    **dict.fromkeys(("+", "-"), 4),
    **dict.fromkeys(("*", "/", "%", "atan2"), 5),
    "^": _POWER,
}
_WORDS = KEYWORDS | {TokenKind.IDENTIFIER, TokenKind.METRIC_IDENTIFIER}
_METRIC_NAMES = _WORDS - {"atan2", "bool", "group_left", "group_right", "ignoring", "on"}
_LABEL_NAMES = _WORDS - {"without"}
_MATCH_OPS = frozenset(MatchOp)
_GROUP_SIDES = {"group_left": Cardinality.MANY_TO_ONE, "group_right": Cardinality.ONE_TO_MANY}
_EDGES: dict[str, Edges] = {"anchored": "anchored", "smoothed": "smoothed"}
_CALLABLE = (TokenKind.IDENTIFIER, "start", "end")

# Dashboards send the same shapes again and again, and a tree never changes.
_shapes: Cache[Shape] = Cache(16 * MIB)
_selector_shapes: Cache[Shape] = Cache(_shapes.budget)
_REMEMBERED_CHARACTERS = 16_384
_PART_BYTES, _CHARACTER_BYTES = 2000, 16


def parse(text: str) -> Expr:
    """Raises ParseError, a BadInputError, unless the query is well-formed and well-typed."""
    if len(text) > _REMEMBERED_CHARACTERS:
        return _parse(text)[0]
    key, values = split_values(text)
    if (shape := _shapes.get(key)) is not None:
        return shape.filled(values)
    if (shape := _shapes.get(text)) is not None:
        return shape.tree
    expr, matchers = _parse(text)
    if (shape := Shape.of(text, expr, matchers)) is None:
        key, shape = text, Shape(expr, [], [])
    parts = sum(1 + len(node.matchers) if isinstance(node, VectorSelector) else 1 for node in walk(expr))
    _shapes.put(key, shape, parts * _PART_BYTES + len(text) * _CHARACTER_BYTES)
    return expr


def _parse(text: str) -> tuple[Expr, dict[Position, Matcher]]:
    lexer = Lexer(text)
    if lexer.next.kind == TokenKind.END:
        raise ParseError((1, 1), "no expression found in input")
    parser = _Parser(lexer)
    expr = parser.expression()
    lexer.expect(TokenKind.END)
    check_types(expr)
    return expr, parser.matchers


def parse_selector(text: str) -> tuple[Matcher, ...]:
    """A bare selector, as in `match[]`. Unlike one in a query, it may match every series."""
    work.checkpoint()
    if len(text) > _REMEMBERED_CHARACTERS:
        return _parse_selector(text)[0].matchers
    key, values = split_values(text)
    if (shape := _selector_shapes.get(key)) is not None:
        return cast(VectorSelector, shape.filled(values)).matchers
    selector, matchers = _parse_selector(text)
    if (shape := Shape.of(text, selector, matchers)) is not None:
        size_bytes = (1 + len(selector.matchers)) * _PART_BYTES + len(text) * _CHARACTER_BYTES
        _selector_shapes.put(key, shape, size_bytes)
    return selector.matchers


def _parse_selector(text: str) -> tuple[VectorSelector, dict[Position, Matcher]]:
    lexer = Lexer(text)
    if lexer.next.kind != "{" and lexer.next.kind not in _METRIC_NAMES:
        lexer.unexpected()
    parser = _Parser(lexer)
    selector = parser.selector(None if lexer.next.kind == "{" else lexer.take())
    lexer.expect(TokenKind.END)
    return selector, parser.matchers


class _Parser:
    def __init__(self, lexer: Lexer) -> None:
        self._lexer = lexer
        self._depth = 0
        self.matchers: dict[Position, Matcher] = {}  # By where their values start.
        self._cpu_deadline = work.cpu_seconds() + MAX_MATCHER_CPU_SECONDS

    def expression(self, lowest_precedence: int = 1) -> Expr:
        work.checkpoint()
        self._depth += 1
        check_depth(self._depth, self._lexer.next.position)
        expr = self._signed() if self._lexer.next.kind in ("+", "-") else self._modified(self._operand())
        check_depth(expr.height, expr.position)
        while _PRECEDENCE.get(self._lexer.next.kind, 0) >= lowest_precedence:
            expr = self._binary(expr)
        self._depth -= 1
        return expr

    def _signed(self) -> Expr:
        sign = self._lexer.take()
        expr = self.expression(_POWER)
        if isinstance(expr, NumberLiteral):
            return replace(
                expr, value=-expr.value if sign.kind == "-" else expr.value, position=sign.position
            )
        return Unary(sign.kind, expr, position=sign.position)

    def _binary(self, lhs: Expr) -> Binary:
        op = self._lexer.take()
        return_bool = self._lexer.accept("bool") is not None
        matching = self._with_fills(self._matching(op.kind))
        # Only ^ groups to the right.
        rhs = self.expression(min(_PRECEDENCE[op.kind] + 1, _POWER))
        check_depth(1 + max(lhs.height, rhs.height), op.position)
        # Matching labels and fills beside a scalar are kept for the type check to refuse.
        is_kept = matching.labels or matching.fills or rhs.type is lhs.type is ValueType.VECTOR
        kept = matching if is_kept else None
        return Binary(op.kind, lhs, rhs, kept, return_bool, op.position, position=lhs.position)

    def _matching(self, op: str) -> VectorMatching:
        lexer = self._lexer
        cardinality = Cardinality.MANY_TO_MANY if op in SET_OPERATORS else Cardinality.ONE_TO_ONE
        if lexer.next.kind not in ("on", "ignoring"):
            return VectorMatching(cardinality)
        on = lexer.take().kind == "on"
        labels = self._label_list()
        if lexer.next.kind not in _GROUP_SIDES:
            return VectorMatching(cardinality, on, labels)
        cardinality = _GROUP_SIDES[lexer.take().kind]
        return VectorMatching(cardinality, on, labels, self._label_list() if lexer.next.kind == "(" else ())

    def _with_fills(self, matching: VectorMatching) -> VectorMatching:
        lexer = self._lexer
        fills: dict[str, float] = {}
        while (sides := FILL_MODIFIERS.get(lexer.next_word)) and lexer.next_is_called:
            if not sides.isdisjoint(fills):
                lexer.unexpected()
            lexer.take()
            lexer.expect("(")
            fills |= dict.fromkeys(sides, self._signed_number("fill", "number"))
            lexer.expect(")", "fill", '")"')
        return replace(matching, fill_left=fills.get("left"), fill_right=fills.get("right"))

    def _signed_number(self, context: str, expected: str) -> float:
        lexer = self._lexer
        sign = -1 if lexer.next.kind in ("+", "-") and lexer.take().kind == "-" else 1
        if lexer.next.kind not in (TokenKind.NUMBER, TokenKind.DURATION):
            lexer.unexpected(context, expected)
        return sign * lexer.take().number()

    def _label_list(self) -> tuple[str, ...]:
        lexer = self._lexer
        lexer.expect("(", "grouping opts", '"("')
        names = []
        while not lexer.accept(")"):
            if lexer.next.kind != TokenKind.STRING and lexer.next.kind not in _LABEL_NAMES:
                lexer.unexpected("grouping opts", "label")
            token = lexer.take()
            name = unquote(token.text) if token.kind == TokenKind.STRING else token.text
            if not name or name != valid_utf8(name):
                raise ParseError(token.position, f"invalid label name for grouping: {quote(name[:200])}")
            names.append(name)
            if lexer.next.kind != ")":
                lexer.expect(",", "grouping opts", '"," or ")"')
        return tuple(names)

    def _operand(self) -> Expr:
        lexer = self._lexer
        kind, _, position = lexer.next
        if kind in (TokenKind.NUMBER, TokenKind.DURATION):
            return NumberLiteral(lexer.take().number(), kind == TokenKind.DURATION, position=position)
        if kind == TokenKind.STRING:
            return StringLiteral(unquote(lexer.take().text), position=position)
        if kind == "{":
            return self.selector(None)
        if lexer.accept("("):
            expr = self.expression()
            lexer.expect(")")
            return Paren(expr, position=position)
        if kind not in _METRIC_NAMES:
            lexer.unexpected()
        name = lexer.take()
        if kind in AGGREGATIONS and lexer.next.kind in ("(", "by", "without"):
            return self._aggregation(name)
        if kind in _CALLABLE and lexer.next.kind == "(":
            args = self._arguments()
            if name.text not in FUNCTIONS:
                raise ParseError(position, f"unknown function with name {quote(name.text[:200])}")
            return Call(name.text, args, position=position)
        return self.selector(name)

    def _arguments(self, context: str = "") -> tuple[Expr, ...]:
        lexer = self._lexer
        lexer.expect("(", context)
        if lexer.accept(")"):
            return ()
        args = [self.expression()]
        while comma := lexer.accept(","):
            if lexer.next.kind == ")":
                raise ParseError(comma.position, "trailing commas not allowed in function call args")
            args.append(self.expression())
        lexer.expect(")", context)
        return tuple(args)

    def _aggregation(self, op: Token) -> Aggregate:
        modifier, grouping = self._grouping()
        args = self._arguments("aggregation")
        if not modifier:
            modifier, grouping = self._grouping()
        wanted = 1 if AGGREGATIONS[op.kind] is None else 2
        if not args:
            raise ParseError(op.position, "no arguments for aggregate expression provided")
        if len(args) != wanted:
            raise ParseError(
                op.position,
                "wrong number of arguments for aggregate expression provided, "
                f"expected {wanted}, got {len(args)}",
            )
        param = args[0] if wanted == 2 else None
        return Aggregate(op.kind, args[-1], param, grouping, modifier == "without", position=op.position)

    def _grouping(self) -> tuple[str, tuple[str, ...]]:
        if self._lexer.next.kind not in ("by", "without"):
            return "", ()
        return self._lexer.take().kind, self._label_list()

    def selector(self, name: Token | None) -> VectorSelector:
        lexer = self._lexer
        position = (name or lexer.next).position
        matchers = []
        if lexer.accept("{"):
            while not lexer.accept("}"):
                matchers.append(self._matcher())
                if lexer.next.kind != "}":
                    lexer.expect(",", "label matching", '"," or "}"')
        if name is not None:
            matchers.append(Matcher(METRIC_NAME, MatchOp.EQUAL, name.text))
        return VectorSelector(tuple(matchers), name.text if name else "", position=position)

    def _matcher(self) -> Matcher:
        lexer = self._lexer
        position = lexer.next.position
        if quoted := lexer.accept(TokenKind.STRING):
            name = valid_utf8(unquote(quoted.text))
            if lexer.next.kind not in _MATCH_OPS:
                return Matcher(METRIC_NAME, MatchOp.EQUAL, name)
        else:
            name = lexer.expect(TokenKind.IDENTIFIER, "label matching", 'identifier or "}"').text
            if lexer.next.kind not in _MATCH_OPS:
                lexer.unexpected("label matching", "label matching operator")
        op = MatchOp(lexer.take().kind)
        value = lexer.expect(TokenKind.STRING, "label matching", "string")
        work.checkpoint()
        if work.cpu_seconds() > self._cpu_deadline:
            raise ParseError(
                position,
                f"the query's regular expressions take more than {MAX_MATCHER_CPU_SECONDS} s to compile; "
                "use fewer or simpler ones",
            )
        try:
            matcher = self.matchers[value.position] = Matcher(name, op, valid_utf8(unquote(value.text)))
        except BadInputError as error:
            raise ParseError(position, str(error)) from None
        return matcher

    def _modified(self, expr: Expr) -> Expr:
        """`expr` with the ranges and modifiers that follow it."""
        lexer = self._lexer
        while True:
            if bracket := lexer.accept("["):
                expr = self._ranged(expr, bracket.position)
            elif lexer.accept("offset"):
                expr = _with_offset(expr, parse_offset(lexer))
            elif lexer.accept("@"):
                expr = _with_at(expr, self._at(expr.position))
            elif lexer.next_word in _EDGES:
                expr = _with_edges(expr, _EDGES[lexer.take().text.lower()])
            else:
                return expr

    def _ranged(self, expr: Expr, bracket: Position) -> MatrixSelector | Subquery:
        lexer = self._lexer
        length = parse_range(lexer)
        check_depth(1 + expr.height, bracket)
        if lexer.accept(":"):
            step = Duration(0) if lexer.next.kind == "]" else parse_step(lexer)
            lexer.expect("]", "subquery selector", '"]"')
            return Subquery(
                expr, length.ms, step.ms, range_expr=length.expr, step_expr=step.expr, position=expr.position
            )
        lexer.expect("]", "subquery or range", '":" or "]"')
        if not isinstance(expr, VectorSelector):
            raise ParseError(bracket, "ranges only allowed for vector selectors")
        if expr.offset_ms or expr.offset_expr:
            raise ParseError(bracket, "no offset modifiers allowed before range")
        if isinstance(expr.at, int):
            raise ParseError(bracket, "no @ modifiers allowed before range")
        return MatrixSelector(expr, length.ms, length.expr, position=expr.position)

    def _at(self, position: Position) -> At:
        lexer = self._lexer
        if lexer.next.kind in ("start", "end"):
            edge = lexer.take()
            lexer.expect("(", "@", "timestamp")
            lexer.expect(")", "@", "timestamp")
            return "start" if edge.kind == "start" else "end"
        seconds = self._signed_number("@", "timestamp")
        # Half of the open-ended range, so that ranges and offsets added to it stay within that.
        if not abs(seconds) * 1000 < MAX_TIME_MS / 2:
            shown = f"{seconds:f}" if math.isfinite(seconds) else format_number(seconds)
            raise ParseError(position, f"timestamp out of bounds for @ modifier: {shown}")
        fraction, whole = math.modf(abs(seconds) * 1000)
        return (-1 if seconds < 0 else 1) * (int(whole) + (fraction >= 0.5))


def _with_offset(expr: Expr, offset: Duration) -> Expr:
    if isinstance(expr, MatrixSelector):
        return replace(expr, selector=_with_offset(expr.selector, offset))  # type: ignore[arg-type]
    target = _modifiable(expr, "offset")
    if target.offset_ms or target.offset_expr:
        raise ParseError(expr.position, "offset may not be set multiple times")
    return replace(target, offset_ms=offset.ms, offset_expr=offset.expr)


def _with_at(expr: Expr, at: At) -> Expr:
    if isinstance(expr, MatrixSelector):
        return replace(expr, selector=_with_at(expr.selector, at))  # type: ignore[arg-type]
    target = _modifiable(expr, "@")
    if target.at is not None:
        raise ParseError(expr.position, "@ <timestamp> may not be set multiple times")
    return replace(target, at=at)


def _with_edges(expr: Expr, edges: Edges) -> Expr:
    if isinstance(expr, MatrixSelector):
        return replace(expr, selector=_with_edges(expr.selector, edges))  # type: ignore[arg-type]
    if not isinstance(expr, VectorSelector):
        problem = "is not supported for subqueries" if isinstance(expr, Subquery) else "not implemented"
        raise ParseError(expr.position, f"{edges} modifier {problem}")
    if expr.edges not in (None, edges):
        raise ParseError(expr.position, "anchored and smoothed modifiers cannot be used together")
    return replace(expr, edges=edges)


def _modifiable(expr: Expr, modifier: str) -> VectorSelector | Subquery:
    if not isinstance(expr, VectorSelector | Subquery):
        raise ParseError(
            expr.position,
            f"{modifier} modifier must be preceded by an instant vector selector or range vector selector "
            "or a subquery",
        )
    return expr
