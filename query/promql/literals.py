"""How strings, numbers and durations are spelled. Readers raise ValueError with the reason."""

import math
import re

from promlake.common.units import parse_duration_ms

# Prometheus holds durations as 64-bit nanoseconds: about 292 years.
MAX_DURATION_SECONDS = 2**63 / 1e9

_SHORT_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
_UNICODE_ESCAPE = re.compile(r"\\\\|\\u(.{4})|\\U(.{8})")
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]")
_OCTAL = re.compile(r"0[0-7_]+")
_UNKNOWN_UNIT = re.compile(r"(?<=[0-9])(?!(?:ms|[smhdwy])(?:[0-9]|$))[^0-9]+|^\.")
_SURROGATE = re.compile("[\ud800-\udfff]")


def quote(text: str, mark: str = '"') -> str:
    """A string literal for `text`, as Go's `%q` writes it."""
    text = text.replace("\\", "\\\\").replace(mark, "\\" + mark)
    if not text.isprintable():
        text = _NOT_PLAIN_ASCII.sub(lambda match: _escape(match[0]), text)
    return mark + text + mark


def _escape(character: str) -> str:
    code = ord(character)
    if character.isprintable():
        return character
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return _SHORT_ESCAPES.get(character, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def unquote(literal: str) -> str:
    """The value of a well-formed literal that is given with one character for each byte."""
    body = literal[1:-1]
    if literal[0] != "`" and "\\" in body:
        if "\\u" in body or "\\U" in body:
            body = _UNICODE_ESCAPE.sub(_utf8_bytes, body)
        # Every escape that is left stands for one byte, and means the same in Python.
        body = body.encode("latin-1").decode("unicode_escape")
    return from_bytes(body)


def _utf8_bytes(escape: re.Match[str]) -> str:
    if not escape.lastindex:
        return escape[0]
    return "".join(f"\\x{byte:02x}" for byte in chr(int(escape[escape.lastindex], 16)).encode())


def from_bytes(text: str) -> str:
    """Decode UTF-8 that is given with one character for each byte."""
    return text if text.isascii() else text.encode("latin-1").decode(errors="surrogateescape")


def valid_utf8(text: str) -> str:
    """With U+FFFD for each byte that is not UTF-8."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def read_number(text: str) -> float:
    is_hex = text[:2] in ("0x", "0X")
    if is_hex or _OCTAL.fullmatch(text):
        whole = int(text, 16 if is_hex else 8)
        if whole < 2**63:
            return float(whole)
    if is_hex or (math.isinf(value := float(text)) and not text.isalpha()):
        raise ValueError(f"error parsing number: {quote(text[:40])} is out of range")
    return value


def read_duration_seconds(text: str) -> float:
    if unit := _UNKNOWN_UNIT.search(text):
        raise ValueError(f"unknown unit {quote(unit[0])} in duration {quote(text[:40])}")
    try:
        seconds = parse_duration_ms(text) / 1000
    except ValueError:
        raise ValueError(f"not a valid duration string: {quote(text[:40])}") from None
    if seconds > MAX_DURATION_SECONDS:
        raise ValueError("duration out of range")
    return seconds
