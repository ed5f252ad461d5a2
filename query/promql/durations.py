"""Durations in ranges, steps and offsets. Arithmetic on constants is worked out while parsing."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from .lexer import DURATION_FUNCTIONS, Lexer, ParseError, Token, TokenKind, check_depth
from .literals import MAX_DURATION_SECONDS
from .nodes import Arithmetic, NumberLiteral, Position

Term = Arithmetic | NumberLiteral

_LITERALS = (TokenKind.NUMBER, TokenKind.DURATION)
_SIGNS = ("+", "-")
_POWER = 3
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%": 2, "^": _POWER}
_OPERATIONS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "^": math.pow,
    "min_of": min,
    "max_of": max,
}
_BY_ZERO = {"/": "division by zero", "%": "modulo by zero"}
_EXPECTED = "number, duration, step(), or range()"


class Duration(NamedTuple):
    """As in a node's `_ms` and `_expr` fields."""

    ms: int
    expr: Arithmetic | None = None


def parse_range(lexer: Lexer) -> Duration:
    return _finish(_DurationParser(lexer, "subquery or range selector", _EXPECTED).expression(), False)


def parse_step(lexer: Lexer) -> Duration:
    parser = _DurationParser(lexer, "subquery selector", 'number, duration, step(), range(), or "]"')
    return _finish(parser.expression(), False)


def parse_offset(lexer: Lexer) -> Duration:
    """An operator after it belongs to the query, as in `x offset 1m * 2`, unless it starts with "("."""
    parser = _DurationParser(lexer, "offset", _EXPECTED)
    if lexer.next.kind == "(":
        term = parser.expression()
        if isinstance(term, Arithmetic) and not is_open_ended(term):
            term = replace(term, is_wrapped=True)  # It was in parentheses that held a mere number.
    else:
        sign = lexer.take() if lexer.next.kind in _SIGNS else None
        term = _signed(sign, parser.operand(0))
    return _finish(term, True)


def is_open_ended(offset: Arithmetic) -> bool:
    """Whether its text starts with "(", so that it would take in an operator after it."""
    first = offset.operands[0] if offset.op in _PRECEDENCE and len(offset.operands) == 2 else None
    return offset.is_wrapped or (isinstance(first, Arithmetic) and is_open_ended(first))


def duration_ms(term: Term, is_offset: bool, query: Mapping[str, float]) -> int:
    """`query` has the seconds of `step()` and `range()`."""
    seconds = _seconds(term, query)
    if seconds <= 0 and not is_offset:
        raise ParseError(term.position, "duration must be greater than 0")
    _check_range(seconds, term.position)
    if isinstance(term, NumberLiteral):
        ms = int(math.copysign(round(abs(seconds) * 1e9) // 1_000_000, seconds))
    else:
        ms = int(seconds * 1000)
    if ms == 0 and not is_offset:
        raise ParseError(term.position, "duration must be at least 1ms")
    return ms


def _finish(term: Term, is_offset: bool) -> Duration:
    ms = 0 if term.query_functions else duration_ms(term, is_offset, {})
    return Duration(ms, term if isinstance(term, Arithmetic) else None)


def _seconds(term: Term, query: Mapping[str, float]) -> float:
    if isinstance(term, NumberLiteral):
        return term.value
    values = [_seconds(operand, query) for operand in term.operands]
    if len(values) < 2:
        return query[term.op] if not values else -values[0] if term.op == "-" else values[0]
    if term.op in _BY_ZERO and values[1] == 0:
        raise ParseError(term.position, _BY_ZERO[term.op])
    try:
        return math.nan if any(map(math.isnan, values)) else _OPERATIONS[term.op](*values)
    except (OverflowError, ValueError):
        raise ParseError(term.position, "duration out of range") from None


def _check_range(seconds: float, position: Position) -> None:
    if not abs(seconds) <= MAX_DURATION_SECONDS:
        raise ParseError(position, "duration out of range")


def _signed(sign: Token | None, term: Term) -> Term:
    if sign is None:
        return term
    if isinstance(term, NumberLiteral):
        return replace(term, value=-term.value if sign.kind == "-" else term.value, position=sign.position)
    return Arithmetic("-", (term,), position=sign.position) if sign.kind == "-" else term


class _DurationParser:
    def __init__(self, lexer: Lexer, context: str, expected: str) -> None:
        self._lexer = lexer
        self._context = context
        self._expected = expected

    def expression(self, lowest_precedence: int = 1, depth: int = 0) -> Term:
        left = self.operand(depth)
        while (precedence := _PRECEDENCE.get(self._lexer.next.kind, 0)) >= lowest_precedence:
            op = self._lexer.take()
            depth += 1
            right = self.expression(min(precedence + 1, _POWER), depth)
            if op.kind in _BY_ZERO and isinstance(right, NumberLiteral) and right.value == 0:
                raise ParseError(op.position, _BY_ZERO[op.kind])
            left = Arithmetic(op.kind, (left, right), position=left.position)
            check_depth(left.height, op.position)
        return left

    def operand(self, depth: int) -> Term:
        lexer = self._lexer
        check_depth(depth, lexer.next.position)
        if lexer.next.kind in _SIGNS:
            return _signed(lexer.take(), self.expression(_POWER, depth + 1))
        if lexer.accept("("):
            inner = self.expression(1, depth + 1)
            self._expect(")")
            return inner if isinstance(inner, NumberLiteral) else replace(inner, is_wrapped=True)
        if lexer.next_word in DURATION_FUNCTIONS:
            return self._call(depth)
        if lexer.next.kind not in _LITERALS:
            lexer.unexpected(self._context, self._expected)
        token = lexer.take()
        literal = NumberLiteral(token.number(), token.kind == TokenKind.DURATION, position=token.position)
        _check_range(literal.value, token.position)
        return literal

    def _call(self, depth: int) -> Arithmetic:
        name, position = self._lexer.next_word, self._lexer.take().position
        self._expect("(")
        operands: tuple[Term, ...] = ()
        if name in _OPERATIONS:
            first = self.expression(1, depth + 1)
            self._expect(",")
            operands = (first, self.expression(1, depth + 1))
        self._expect(")")
        return Arithmetic(name, operands, position=position)

    def _expect(self, kind: str) -> None:
        self._lexer.expect(kind, self._context, self._expected)
