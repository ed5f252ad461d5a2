"""Binary operators between floats."""

import math

import numpy as np

from promlake.common.jit import I64, F64x2D, MutF64x2D, kernel
from promlake.query.engine.cells import absent, is_float

_SYMBOLS = ("+", "-", "*", "/", "%", "^", "atan2", "==", "!=", "<", "<=", ">", ">=")
OPERATORS = {symbol: code for code, symbol in enumerate(_SYMBOLS)}
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MODULO, _POWER, _ATAN2 = range(7)
_EQUAL, _UNEQUAL, _LESS, _AT_MOST, _GREATER, _AT_LEAST = range(7, 13)

# What a comparison gives where it holds.
KEEP_LEFT, KEEP_RIGHT, GIVE_BOOL = range(3)


@kernel
def operate(
    operator: int, outcome: int, left: F64x2D, left_rows: I64, right: F64x2D, right_rows: I64, out: MutF64x2D
) -> None:
    """Row `i` of `out` pairs `left_rows[i]` with `right_rows[i]`. It is absent unless both are floats."""
    if_less = operator in (_UNEQUAL, _LESS, _AT_MOST)
    if_equal = operator in (_EQUAL, _AT_MOST, _AT_LEAST)
    if_greater = operator in (_UNEQUAL, _GREATER, _AT_LEAST)
    for row in range(len(left_rows)):
        left_row, right_row = left_rows[row], right_rows[row]
        # The first loop has no calls, so that it is vectorised.
        if operator <= _DIVIDE or operator >= _EQUAL:
            for step in range(out.shape[1]):
                a, b = left[left_row, step], right[right_row, step]
                if operator == _ADD:
                    result = a + b
                elif operator == _SUBTRACT:
                    result = a - b
                elif operator == _MULTIPLY:
                    result = a * b
                elif operator == _DIVIDE:
                    result = a / b
                else:
                    holds = (if_less & (a < b)) | (if_equal & (a == b)) | (if_greater & (a > b))
                    holds |= (operator == _UNEQUAL) & (a != b)
                    if outcome == GIVE_BOOL:
                        result = 1.0 if holds else 0.0
                    else:
                        result = (a if outcome == KEEP_LEFT else b) if holds else absent()
                out[row, step] = result if is_float(a) & is_float(b) else absent()
        else:
            for step in range(out.shape[1]):
                a, b = left[left_row, step], right[right_row, step]
                if not (is_float(a) and is_float(b)):
                    result = absent()
                elif operator == _MODULO:
                    result = np.fmod(a, b)
                elif operator == _POWER:
                    result = math.pow(a, b)
                else:
                    result = math.atan2(a, b)
                out[row, step] = result
