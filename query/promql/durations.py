"""Durations in ranges, steps and offsets. They may be arithmetic on constants, worked out while parsing."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from promlake.common.numbers import format_number
from promlake.common.units import format_duration

from .lexer import Lexer, ParseError, Token, TokenKind, check_depth
from .literals import MAX_DURATION_SECONDS
from .nodes import Position

_LITERALS = (TokenKind.NUMBER, TokenKind.DURATION)
_SIGNS = ("+", "-")
_POWER = 3
_OPERATORS: dict[str, tuple[int, Callable[[float, float], float]]] = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "/": (2, operator.truediv),
    "%": (2, math.fmod),
    "^": (_POWER, math.pow),
}


class Duration(NamedTuple):
    """`text` is the arithmetic that gave it, tidied; it is empty for a plain duration."""

    ms: int
    text: str = ""


class _Term(NamedTuple):
    seconds: float
    text: str
    position: Position
    is_literal: bool = False
    is_wrapped: bool = False


def parse_range(lexer: Lexer, context: str, expected: str) -> Duration:
    """A range or a subquery's step."""
    term = _DurationParser(lexer, context, expected).expression()
    if term.seconds <= 0:
        raise ParseError(term.position, "duration must be greater than 0")
    duration = _finish(term)
    if duration.ms == 0:
        raise ParseError(term.position, "duration must be at least 1ms")
    return duration


def parse_offset(lexer: Lexer) -> Duration:
    """After a plain duration, an operator belongs to the query: `x offset 1m * 2` doubles `x`."""
    parser = _DurationParser(lexer, "offset", "number or duration")
    sign = lexer.take() if lexer.next.kind in _SIGNS else None
    if lexer.next.kind in _LITERALS:
        return _finish(_signed(sign, parser.operand(0)))
    first = _signed(sign, parser.expression(_POWER)) if sign else parser.operand(0)
    duration = _finish(parser.operations(first, 1, 0))
    if duration.text and not duration.text.removeprefix("-").startswith("("):
        return Duration(duration.ms, f"({duration.text})")
    return duration


def _finish(term: _Term) -> Duration:
    _check_range(term)
    if term.is_literal:
        nanoseconds = round(abs(term.seconds) * 1e9)
        return Duration(int(math.copysign(nanoseconds // 1_000_000, term.seconds)))
    return Duration(int(term.seconds * 1000), term.text)


def _check_range(term: _Term) -> None:
    if not abs(term.seconds) <= MAX_DURATION_SECONDS:
        raise ParseError(term.position, "duration out of range")


def _signed(sign: Token | None, term: _Term) -> _Term:
    if sign is None:
        return term
    if sign.kind == "+":
        return term._replace(position=sign.position)
    text = term.text[1:] if term.is_literal and term.text.startswith("-") else "-" + term.text
    return _Term(-term.seconds, text, sign.position, term.is_literal)


class _DurationParser:
    def __init__(self, lexer: Lexer, context: str, expected: str) -> None:
        self._lexer = lexer
        self._context = context
        self._expected = expected

    def expression(self, lowest_precedence: int = 1, depth: int = 0) -> _Term:
        return self.operations(self.operand(depth), lowest_precedence, depth)

    def operations(self, left: _Term, lowest_precedence: int, depth: int) -> _Term:
        while self._lexer.next.kind in _OPERATORS:
            precedence, apply = _OPERATORS[self._lexer.next.kind]
            if precedence < lowest_precedence:
                break
            op = self._lexer.take()
            depth += 1
            right = self.expression(min(precedence + 1, _POWER), depth)
            if op.kind in "/%" and right.seconds == 0:
                raise ParseError(op.position, "division by zero" if op.kind == "/" else "modulo by zero")
            try:
                seconds = apply(left.seconds, right.seconds)
            except (OverflowError, ValueError):
                raise ParseError(left.position, "duration out of range") from None
            is_negative_base = op.kind == "^" and left.text.startswith("-")
            left_text = f"({left.text})" if is_negative_base else left.text
            left = _Term(seconds, f"{left_text} {op.kind} {right.text}", left.position)
        return left

    def operand(self, depth: int) -> _Term:
        lexer = self._lexer
        check_depth(depth, lexer.next.position)
        if lexer.next.kind in _SIGNS:
            return _signed(lexer.take(), self.expression(_POWER, depth + 1))
        if lexer.accept("("):
            inner = self.expression(1, depth + 1)
            lexer.expect(")", self._context, self._expected)
            if inner.is_literal or inner.is_wrapped:
                return inner
            return inner._replace(text=f"({inner.text})", is_wrapped=True)
        if lexer.next.kind not in _LITERALS:
            lexer.unexpected(self._context, self._expected)
        token = lexer.take()
        seconds = token.number()
        text = (
            format_number(seconds)
            if token.kind == TokenKind.NUMBER
            else format_duration(round(seconds * 1000))
        )
        term = _Term(seconds, text, token.position, is_literal=True)
        _check_range(term)
        return term
