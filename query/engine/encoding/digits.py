"""Many numbers as text. orjson finds each float's shortest digits, and a kernel respells them as Go does."""

from __future__ import annotations

import math

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from promlake.common.jit import F64, I64, U8, MutI64, MutU8, helper, kernel
from promlake.query.engine.kernels.integers import signed, unsigned

from .texts import Texts, bytes_of, copy, room_for

_COMMA, _MINUS, _POINT, _ZERO, _PLUS, _EXPONENT, _CLOSING = b",-.0+e]"
_WORDS = bytes_of(b"NaN+Inf-Inf")
_LONGEST_VALUE = 26
_LONGEST_PLAIN_VALUE = 330
_LONGEST_TIME = 22


def value_texts(values: NDArray[np.float64]) -> Texts:
    """As `literals.format_value` writes each."""
    return _texts(values, -6, 21, _LONGEST_VALUE)


def plain_strings(values: NDArray[np.float64]) -> pa.StringArray:
    """As `literals.format_number` writes each."""
    return _texts(values, -400, 400, _LONGEST_PLAIN_VALUE).to_arrow()


def time_texts(ts_ms: NDArray[np.int64]) -> Texts:
    """In seconds, with three decimals or none."""
    offsets, data = np.zeros(len(ts_ms) + 1, np.int64), room_for(_LONGEST_TIME * len(ts_ms))
    _write_times(ts_ms, offsets, data)
    return Texts(offsets, data)


def _texts(values: NDArray[np.float64], lowest_plain: int, lowest_scientific: int, longest: int) -> Texts:
    values = np.ascontiguousarray(values)
    source = bytes_of(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
    offsets, data = np.zeros(len(values) + 1, np.int64), room_for(longest * len(values))
    _respell(values, source, _WORDS, lowest_plain, lowest_scientific, np.empty(32, np.uint8), offsets, data)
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


@kernel
def _write_times(ts_ms: I64, offsets: MutI64, out: MutU8) -> None:
    for i in range(len(ts_ms)):
        at = offsets[i]
        out[at] = _MINUS
        at = _write_whole(abs(ts_ms[i]) // 1000, signed(1), out, at + (ts_ms[i] < 0))
        if ts_ms[i] % 1000:
            out[at] = _POINT
            at = _write_whole(abs(ts_ms[i]) % 1000, signed(3), out, at + 1)
        offsets[i + 1] = at


@kernel
def _respell(
    values: F64,
    source: U8,
    words: U8,
    lowest_plain: int,
    lowest_scientific: int,
    digits: MutU8,
    offsets: MutI64,
    out: MutU8,
) -> None:
    """`source` is the values as a JSON array. The two limits are powers of ten; `digits` is scratch."""
    end = signed(0)
    for i in range(len(values)):
        start = end = end + 1
        at, exponent_at = offsets[i], signed(0)
        # Most numbers need only copying, so do that while looking for their end.
        while True:
            byte = source[unsigned(end)]
            if byte in (_COMMA, _CLOSING):
                break
            exponent_at = end if byte == _EXPONENT else exponent_at
            out[unsigned(at + end - start)] = byte
            end += 1
        value = values[i]
        if not math.isfinite(value):
            first = 0 if value != value else 3 if value > 0 else 7
            at = copy(words, first, first + (4 if first else 3), out, at)
        elif not exponent_at:
            at += end - start - (2 if source[end - 2] == _POINT and source[end - 1] == _ZERO else 0)
        else:
            at += value < 0
            size = power = 0
            for k in range(start, exponent_at):
                digits[size] = source[k]
                size += source[k] >= _ZERO
            for k in range(exponent_at + 1, end):
                power = power * 10 + signed(source[k]) - _ZERO if source[k] >= _ZERO else power
            power = -power if source[exponent_at + 1] == _MINUS else power
            is_plain = lowest_plain <= power < lowest_scientific
            units = power if is_plain else 0
            for k in range(min(units, 0), max(units + 1, size)):
                if k == units + 1:
                    out[at] = _POINT
                    at += 1
                out[at] = digits[k] if 0 <= k < size else _ZERO
                at += 1
            if not is_plain:
                out[at], out[at + 1] = _EXPONENT, _MINUS if power < 0 else _PLUS
                at = _write_whole(abs(power), signed(2), out, at + 2)
        offsets[i + 1] = at
