"""Single numbers, written as Prometheus writes them."""

import math
from decimal import Decimal

from promlake.query.promql.literals import format_number


def format_plain(value: float) -> str:
    """Never with an exponent, as in scalar results."""
    return format_number(float(value))


def format_value(value: float) -> str:
    """A sample's value in the HTTP API: with an exponent below 1e-6 and from 1e21."""
    return _format(value, -6, 21)


def format_general(value: float) -> str:
    """Go's `%g`, as in warnings and the text exposition format: with an exponent below 1e-4 and from 1e6."""
    return _format(value, -4, 6)


def _format(value: float, lowest_plain_power: int, lowest_scientific_power: int) -> str:
    digits = Decimal(repr(float(value))).normalize()
    power = digits.adjusted()
    if not math.isfinite(value) or lowest_plain_power <= power < lowest_scientific_power:
        return format_plain(value)
    return f"{digits.scaleb(-power):f}e{power:+03d}"
