"""Numbers as Prometheus writes them."""

import math
from decimal import Decimal


def format_number(value: float) -> str:
    """The shortest digits that read back as `value`, without an exponent."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return f"{Decimal(repr(float(value))):f}".removesuffix(".0")


def format_value(value: float) -> str:
    """A sample's value in the HTTP API: with an exponent below 1e-6 and from 1e21."""
    return _format_by_size(value, -6, 21)


def format_general(value: float) -> str:
    """Go's `%g`, as in warnings and the text exposition format: with an exponent below 1e-4 and from 1e6."""
    return _format_by_size(value, -4, 6)


def _format_by_size(value: float, lowest_plain_power: int, lowest_scientific_power: int) -> str:
    """The shortest digits, with an exponent unless their power of ten lies between the two."""
    digits = Decimal(repr(float(value))).normalize()
    power = digits.adjusted()
    if not math.isfinite(value) or lowest_plain_power <= power < lowest_scientific_power:
        return format_number(value)
    return f"{digits.scaleb(-power):f}e{power:+03d}"
