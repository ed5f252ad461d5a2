"""Splits a template into plain text and the words of its `{{ actions }}`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .values import TemplateError

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_WORD = re.compile(
    r"""(?P<close>[ \t\r\n]++-\}\}|[ \t\r\n]*+\}\})
    | [ \t\r\n]++
    | (?P<string>"(?:[^"\\\n]|\\.)*+"|`[^`]*+`)
    | (?P<character>'(?:[^'\\\n]|\\.)++')
    | (?P<number>[+-]?\.?[0-9](?:[eEpP][+-]|[\w.])*+)
    | (?P<variable>\$\w*+)
    | (?P<field>\.\w*+)
    | (?P<name>\w++)
    | (?P<mark>:=|[=|(),])""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|([0-3][0-7]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))


class Token(NamedTuple):
    """`kind` is `text`, `open`, `end` or a group of `_WORD`. `attached` means no space came before."""

    kind: str
    text: str
    attached: bool = False


def tokens_of(source: str) -> Iterator[Token]:
    position, trim_start = 0, False
    while True:
        opening = _OPEN.search(source, position)
        text = source[position : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trim_start else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield Token("text", text)
        if opening is None:
            yield Token("end", "the end of the template")
            return
        comment = _COMMENT.match(source, opening.end())
        position = (comment or opening).end()
        if not comment:
            yield Token("open", "{{")
        attached = False
        while (word := _WORD.match(source, position)) and word.lastgroup != "close" and not comment:
            if word.lastgroup:
                yield Token(word.lastgroup, word[0], attached)
            position, attached = word.end(), word.lastgroup is not None
        if word is None or word.lastgroup != "close":
            rest = source[position : position + 20]
            raise TemplateError(f"cannot read {rest!r} inside {{{{ }}}}" if rest else "a {{ has no }}")
        if not comment:
            yield Token("close", "}}")
        position, trim_start = word.end(), "-" in word[0]


def string_of(literal: str) -> str:
    if literal[0] == "`":
        return literal[1:-1].replace("\r", "")

    def unescape(escape: re.Match[str]) -> str:
        byte, octal, short, long, letter = escape.groups()
        if byte or octal:
            return bytes([int(byte, 16) if byte else int(octal, 8)]).decode(errors="surrogateescape")
        return chr(int(short or long, 16)) if letter is None else _ESCAPED[letter]

    try:
        text = _ESCAPE.sub(unescape, literal[1:-1])
        return text.encode(errors="surrogateescape").decode(errors="replace")
    except (KeyError, ValueError, OverflowError):
        raise TemplateError(f"{literal[:100]} has a bad escape; double the backslash or use `...`") from None


def character_of(literal: str) -> int:
    if byte := re.fullmatch(r"'\\(?:x([0-9a-fA-F]{2})|([0-3][0-7]{2}))'", literal):
        return int(byte[1], 16) if byte[1] else int(byte[2], 8)
    if len(text := "'" if literal == r"'\''" else string_of(literal)) != 1:
        raise TemplateError(f"{literal[:100]} is not one character; put text in double quotes")
    return ord(text)


def number_of(literal: str) -> int | float:
    try:
        if "p" in literal.lower():
            return float.fromhex(literal)
        if "x" not in literal.lower() and re.search("[.eE]", literal):
            return float(literal)
        number = int(literal, 8 if re.fullmatch("[+-]?0[0-9]+", literal) else 0)
        if abs(number) < 2**63:
            return number
    except (ValueError, OverflowError):
        pass
    raise TemplateError(f"{literal[:100]!r} is not a number that a template can use")
