"""Many numbers as text. orjson finds each float's shortest digits, and a kernel respells them as Go does."""

from __future__ import annotations

import math

import numpy as np
import orjson
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from promlake.common.jit import F64, U8, MutI64, MutU8, helper, kernel
from promlake.common.words import PADDING_BYTES, borrowed, copy_bytes, put_word, word_at
from promlake.query.engine.kernels.integers import signed, unsigned

from .texts import Texts, bytes_of, room_for

_COMMA, _MINUS, _POINT, _ZERO, _PLUS, _EXPONENT, _CLOSING = b",-.0+e]"
_NOT_A_NUMBER, _INFINITY = (int.from_bytes(word, "little") for word in (b"NaN", b"Inf"))
_MINUSES, _HIGH_BITS = np.uint64(0x2D2D2D2D2D2D2D2D), np.uint64(0x8080808080808080)
_FOUR_DIGITS = np.frombuffer(b"%04d" * 10**4 % tuple(range(10**4)), np.uint32)
# The powers of ten between which the API writes no exponent.
LOWEST_PLAIN, LOWEST_SCIENTIFIC = -6, 21
LONGEST_VALUE = 26
_LONGEST_PLAIN_VALUE = 330


def value_texts(values: NDArray[np.float64]) -> Texts:
    """As `literals.format_value` writes each."""
    return _texts(values, LOWEST_PLAIN, LOWEST_SCIENTIFIC, LONGEST_VALUE)


def plain_strings(values: NDArray[np.float64]) -> pa.StringArray:
    """As `literals.format_number` writes each."""
    return _texts(values, -400, 400, _LONGEST_PLAIN_VALUE).to_arrow()


def shortest_digits(values: NDArray[np.float64]) -> NDArray[np.uint8]:
    """The source for `respell`: a JSON array, whose first number is at 1."""
    return bytes_of(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY) + bytes(PADDING_BYTES))


def _texts(values: NDArray[np.float64], lowest_plain: int, lowest_scientific: int, longest: int) -> Texts:
    values = np.ascontiguousarray(values)
    offsets, data = np.zeros(len(values) + 1, np.int64), room_for(longest * len(values))
    _respell_all(values, shortest_digits(values), lowest_plain, lowest_scientific, offsets, data)
    return Texts(offsets, data)


@helper
def _write_whole(number: int, least_digits: int, out: MutU8, at: int) -> int:
    rest, digits = unsigned(number), 0
    while rest or digits < least_digits:
        rest //= unsigned(10)
        digits += 1
    rest = unsigned(number)
    for k in range(digits):
        out[unsigned(at + digits - 1 - k)] = unsigned(_ZERO) + rest % unsigned(10)
        rest //= unsigned(10)
    return at + digits


@helper
def write_time(time_ms: int, out: MutU8, at: int) -> int:
    """In seconds, with three decimals or none. Returns where it ends."""
    out[unsigned(at)] = _MINUS
    at += time_ms < 0
    seconds, fraction_ms = unsigned(abs(time_ms)) // unsigned(1000), unsigned(abs(time_ms)) % unsigned(1000)
    if unsigned(10**9) <= seconds < unsigned(10**10):  # From 2001 to 2286.
        high, low = seconds // unsigned(10**8), seconds % unsigned(10**8)
        put_word(out, at, unsigned(_FOUR_DIGITS[high]) >> unsigned(16))
        put_word(out, at + 2, unsigned(_FOUR_DIGITS[low // unsigned(10**4)]))
        put_word(out, at + 6, unsigned(_FOUR_DIGITS[low % unsigned(10**4)]))
        at += 10
    else:
        at = _write_whole(signed(seconds), signed(1), out, at)
    if fraction_ms:
        out[unsigned(at)] = _POINT
        at = _write_whole(signed(fraction_ms), signed(3), out, at + 1)
    return at


@helper
def _end_of_digits(source: U8, at: int) -> int:
    """The next comma, bracket or letter: the first is below a minus, and the others have the bit 0x40."""
    stops = unsigned(0)
    while not stops:
        word = word_at(source, at)
        stops = ((word - _MINUSES) | (word << unsigned(1))) & _HIGH_BITS
        at += 8
    return at - 8 + (signed(trailing_zeros(stops)) >> 3)


@helper
def respell(
    value: float, source: U8, start: int, lowest_plain: int, lowest_scientific: int, out: MutU8, at: int
) -> tuple[int, int]:
    """Returns where the next number starts in `source`, and where this one ends in `out`."""
    if not math.isfinite(value):
        out[at] = _MINUS if value < 0 else _PLUS
        at, letters = (at, _NOT_A_NUMBER) if value != value else (at + 1, _INFINITY)
        for k in range(3):
            out[at + k] = letters >> 8 * k & 255
        return start + 5, at + 3  # The source has `null`.
    end = _end_of_digits(source, start)
    if source[unsigned(end)] == _EXPONENT:
        return _respell_scientific(source, start, end, lowest_plain, lowest_scientific, out, at)
    copy_bytes(source, start, end - start, out, at)
    is_whole = (source[unsigned(end - 2)] == _POINT) & (source[unsigned(end - 1)] == _ZERO)
    return end + 1, at + end - start - 2 * is_whole


@helper
def _respell_scientific(
    source: U8, start: int, exponent_at: int, lowest_plain: int, lowest_scientific: int, out: MutU8, at: int
) -> tuple[int, int]:
    out[at] = _MINUS
    is_negative = source[start] == _MINUS
    start, at = start + is_negative, at + is_negative
    end, power = exponent_at + 1, signed(0)
    while source[end] != _COMMA and source[end] != _CLOSING:
        power = power * 10 + signed(source[end]) - _ZERO if source[end] >= _ZERO else power
        end += 1
    power = -power if source[exponent_at + 1] == _MINUS else power
    # One digit, and then perhaps a point and more.
    size = max(exponent_at - start - 1, 1)
    is_plain = lowest_plain <= power < lowest_scientific
    units = power if is_plain else 0
    for k in range(min(units, 0), max(units + 1, size)):
        if k == units + 1:
            out[at] = _POINT
            at += 1
        out[at] = source[start + k + (k > 0)] if 0 <= k < size else _ZERO
        at += 1
    if not is_plain:
        out[at], out[at + 1] = _EXPONENT, _MINUS if power < 0 else _PLUS
        at = _write_whole(abs(power), signed(2), out, at + 2)
    return end + 1, at


@kernel
def _respell_all(
    values: F64, source: U8, lowest_plain: int, lowest_scientific: int, offsets: MutI64, out: MutU8
) -> None:
    source, out, start = borrowed(source), borrowed(out), signed(1)
    for i in range(len(values)):
        start, offsets[i + 1] = respell(
            values[i], source, start, lowest_plain, lowest_scientific, out, offsets[i]
        )
