"""Splits a query into tokens, on demand, so that a query past a limit is refused without reading it all."""

import re
from enum import StrEnum
from typing import NamedTuple, NoReturn

from promlake.common.errors import BadInputError

from .functions import AGGREGATIONS
from .literals import from_bytes, quote, read_duration_seconds, read_number
from .nodes import (
    ARITHMETIC_OPERATORS,
    COMPARISON_OPERATORS,
    MAX_DEPTH,
    SET_OPERATORS,
    TRIM_OPERATORS,
    Position,
)

MAX_QUERY_BYTES = 4 * 1024 * 1024
MAX_TOKENS = 50_000

MODIFIERS = frozenset({"bool", "by", "group_left", "group_right", "ignoring", "offset", "on", "without"})
OPERATORS = ARITHMETIC_OPERATORS | COMPARISON_OPERATORS | SET_OPERATORS | TRIM_OPERATORS | {"@", "=~", "!~"}
KEYWORDS = frozenset({*MODIFIERS, *AGGREGATIONS, *SET_OPERATORS, "atan2", "start", "end"})
DURATION_FUNCTIONS = frozenset({"step", "range", "min_of", "max_of"})

_BLANK = re.compile(r"(?:[ \t\r\n]++|#[^\r\n]*+)*+")
_WORD = re.compile(r"[A-Za-z_:][A-Za-z0-9_:]*+")
_LABEL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*+")
_SYMBOL = re.compile(r"[=!<>]=|[<>]/|=(?!~)|[-+*/%^<>,@(){\[\]]")
_SYMBOL_IN_BRACES = re.compile(r"[=!]~|!=|[=,}]")
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_NUMBER = re.compile(
    rf"0[xX](?:_?[0-9a-fA-F]++)++|(?:{_DIGITS}(?:\.(?:{_DIGITS})?+)?+|\.{_DIGITS})(?:[eE][-+]?{_DIGITS})?+"
)
_UNITS = re.compile(r"(?:[smhdwy]s?+(?:[0-9]++[smhdw]s?+)*+)?+")
_NUMBER_GOES_ON = re.compile(r"[A-Za-z0-9_.]+")
_ESCAPE = (
    r"[abfnrtv\\]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}"
    r"|(?:u|U0000)(?![dD][89a-fA-F])[0-9a-fA-F]{4}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}"
)
_STRING_BODIES = {
    "`": re.compile(r"[^`]*+"),
    **{mark: re.compile(rf"(?:[^\\\n{mark}]++|\\(?:{mark}|{_ESCAPE}))*+") for mark in "\"'"},
}


class ParseError(BadInputError):
    def __init__(self, position: Position, reason: str) -> None:
        super().__init__(f"{position[0]}:{position[1]}: parse error: {reason}")
        self.position = position
        self.reason = reason


class TokenKind(StrEnum):
    """Tokens with no fixed spelling. A symbol's or a keyword's kind is its text, in lower case."""

    IDENTIFIER = "identifier"
    METRIC_IDENTIFIER = "metric identifier"
    STRING = "string"
    NUMBER = "number"
    DURATION = "duration"
    END = "end of input"


class Token(NamedTuple):
    """`text` has one character for each byte of the query."""

    kind: str
    text: str
    position: Position

    def describe(self) -> str:
        if self.kind == TokenKind.END:
            return self.kind
        if self.kind in MODIFIERS:
            return f"<{self.text}>"
        if self.kind in OPERATORS:
            return f"<op:{self.text}>"
        if self.kind in AGGREGATIONS:
            return f"<aggr:{self.text}>"
        shown = 200 if self.kind in (TokenKind.IDENTIFIER, TokenKind.METRIC_IDENTIFIER) else 10
        text = quote(from_bytes(self.text)[:shown]) + ("..." if len(self.text) > shown else "")
        return f"{self.kind} {text}" if isinstance(self.kind, TokenKind) else text

    def number(self) -> float:
        """The value of a number, or of a duration in seconds."""
        try:
            return (
                read_number(self.text) if self.kind == TokenKind.NUMBER else read_duration_seconds(self.text)
            )
        except ValueError as error:
            raise ParseError(self.position, str(error)) from None


def check_depth(depth: int, position: Position) -> None:
    if depth > MAX_DEPTH:
        raise ParseError(
            position,
            f"the expression is more than {MAX_DEPTH} levels deep, counting each operator of a chain; "
            "group its terms in parentheses, or select them with one regular expression",
        )


class Lexer:
    """A cursor over the tokens. `next` is the one that has not been taken yet."""

    def __init__(self, query: str) -> None:
        encoded = query[: MAX_QUERY_BYTES + 1].encode(errors="surrogatepass")
        if len(encoded) > MAX_QUERY_BYTES:
            raise ParseError((1, 1), f"the query is longer than {MAX_QUERY_BYTES} bytes; shorten or split it")
        # One character for each byte, since Prometheus counts columns in bytes.
        self._text = encoded.decode("latin-1")
        self._offset = 0
        self._line = 1
        self._line_start = 0
        self._tokens = 0
        self._open_parentheses = 0
        self._in_braces = False
        self._in_brackets = False
        self._expects_duration = False
        self.next = self._scan()

    def take(self) -> Token:
        token = self.next
        self.next = self._scan()
        return token

    @property
    def next_word(self) -> str:
        """In lower case. Some words are keywords in a few places only, and names elsewhere."""
        return self.next.text.lower() if self.next.kind == TokenKind.IDENTIFIER else ""

    @property
    def next_is_called(self) -> bool:
        return self._text.startswith("(", self._end_of(_BLANK, self._offset))

    def accept(self, kind: str) -> Token | None:
        return self.take() if self.next.kind == kind else None

    def expect(self, kind: str, context: str = "", expected: str = "") -> Token:
        return self.accept(kind) or self.unexpected(context, expected)

    def unexpected(self, context: str = "", expected: str = "") -> NoReturn:
        raise ParseError(
            self.next.position,
            f"unexpected {self.next.describe()}"
            + (f" in {context}" if context else "")
            + (f", expected {expected}" if expected else ""),
        )

    @property
    def _position(self) -> Position:
        return self._line, self._offset - self._line_start + 1

    def _advance(self, end: int) -> None:
        if lines := self._text.count("\n", self._offset, end):
            self._line += lines
            self._line_start = self._text.rindex("\n", self._offset, end) + 1
        self._offset = end

    def _fail(self, reason: str) -> NoReturn:
        raise ParseError(self._position, reason)

    def _end_of(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.match(self._text, start)
        return match.end() if match else start

    def _character(self, offset: int) -> str:
        return from_bytes(self._text[offset : offset + 4])[:1]

    def _quoted_character(self, offset: int) -> str:
        return quote(self._character(offset) or "\ufffd", "'")

    def _scan(self) -> Token:
        self._advance(self._end_of(_BLANK, self._offset))
        if self._offset == len(self._text):
            return self._end()
        self._tokens += 1
        if self._tokens > MAX_TOKENS:
            self._fail(f"the query has more than {MAX_TOKENS} names, values and symbols; shorten or split it")
        kind, end = self._scan_in_braces() if self._in_braces else self._scan_outside_braces()
        token = Token(kind, self._text[self._offset : end], self._position)
        self._advance(end)
        return token

    def _end(self) -> Token:
        if self._in_braces:
            self._fail("unexpected end of input inside braces")
        if self._expects_duration:
            self._fail("unexpected end of input in duration expression")
        if self._open_parentheses:
            self._fail("unclosed left parenthesis")
        if self._in_brackets:
            self._fail("unclosed left bracket")
        return Token(TokenKind.END, "", self._position)

    def _scan_in_braces(self) -> tuple[str, int]:
        first = self._text[self._offset]
        if match := _LABEL_NAME.match(self._text, self._offset):
            return TokenKind.IDENTIFIER, match.end()
        if match := _SYMBOL_IN_BRACES.match(self._text, self._offset):
            self._in_braces = first != "}"
            return match[0], match.end()
        if first in _STRING_BODIES:
            return TokenKind.STRING, self._scan_string(first)
        if first == "!":
            following = self._quoted_character(self._offset + 1)
            self._fail(f"unexpected character after '!' inside braces: {following}")
        if first == "{":
            self._fail("unexpected left brace '{'")
        self._fail(f"unexpected character inside braces: {self._quoted_character(self._offset)}")

    def _scan_outside_braces(self) -> tuple[str, int]:
        first = self._text[self._offset]
        if match := _NUMBER.match(self._text, self._offset):
            self._expects_duration = False
            return self._scan_units(match.end())
        word = _LABEL_NAME.match(self._text, self._offset) if self._in_brackets else None
        if word and word[0].lower() in DURATION_FUNCTIONS:
            self._expects_duration = False
            return TokenKind.IDENTIFIER, word.end()
        if self._expects_duration and first not in "+-*/%^()]":
            if first == ":":
                self._fail("unexpected colon before duration in duration expression")
            self._fail(f"unexpected character in duration expression: {self._quoted_character(self._offset)}")
        if match := _SYMBOL.match(self._text, self._offset):
            self._track_nesting(first)
            return match[0], match.end()
        if first in _STRING_BODIES:
            return TokenKind.STRING, self._scan_string(first)
        if match := _WORD.match(self._text, self._offset):
            if not self._in_brackets:
                return _kind_of_word(match[0]), match.end()
            if first == ":":
                return ":", self._offset + 1
            self._fail(f"unexpected character: '{first}', expected ':'")
        if first in "=!":
            self._fail(f"unexpected character after '{first}': {self._quoted_character(self._offset + 1)}")
        self._fail(f"unexpected character: {self._quoted_character(self._offset)}")

    def _track_nesting(self, symbol: str) -> None:
        match symbol:
            case "(":
                self._open_parentheses += 1
            case ")":
                if not self._open_parentheses:
                    self._fail("unexpected right parenthesis ')'")
                self._open_parentheses -= 1
            case "{":
                self._in_braces = True
            case "[":
                if self._in_brackets:
                    self._fail("unexpected left bracket '['")
                self._in_brackets = self._expects_duration = True
            case "]":
                if not self._in_brackets:
                    self._fail("unexpected right bracket ']'")
                self._in_brackets = self._expects_duration = False

    def _scan_units(self, number_end: int) -> tuple[str, int]:
        end = self._end_of(_UNITS, number_end)
        if rest := _NUMBER_GOES_ON.match(self._text, end):
            self._fail(f"bad number or duration syntax: {quote(self._text[self._offset : rest.end()][:40])}")
        return (TokenKind.NUMBER if end == number_end else TokenKind.DURATION), end

    def _scan_string(self, mark: str) -> int:
        end = self._end_of(_STRING_BODIES[mark], self._offset + 1)
        stop = self._text[end : end + 1]
        if stop == "\\":
            self._fail(_escape_problem(self._character(end + 1)))
        if stop != mark:
            self._fail("unterminated raw string" if mark == "`" else "unterminated quoted string")
        # U+FFFD is what decoding a request leaves in place of bytes that are not UTF-8.
        if "\ufffd" in self._text[self._offset : end].encode("latin-1").decode(errors="replace"):
            self._fail("invalid UTF-8 rune")
        return end + 1


def _kind_of_word(word: str) -> str:
    lower = word.lower()
    if lower in KEYWORDS:
        return lower
    if lower in ("inf", "nan"):
        return TokenKind.NUMBER
    return TokenKind.METRIC_IDENTIFIER if ":" in word else TokenKind.IDENTIFIER


def _escape_problem(character: str) -> str:
    if not character:
        return "escape sequence not terminated"
    if character in "01234567xuU":
        return "escape sequence is incomplete or an invalid Unicode code point"
    shown = f" '{character}'" if character.isprintable() else ""
    return f"unknown escape sequence U+{ord(character):04X}{shown}"
