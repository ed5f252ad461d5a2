"""Histograms as the text that `count_values` puts in a label."""

from collections.abc import Iterator

from promlake.common.numbers import format_general

from .buckets import CLOSED, OPEN, OPEN_LEFT, OPEN_RIGHT, spell_out
from .table import COUNT, SUM, Histograms

_BRACKETS = {OPEN_LEFT: ("(", "]"), OPEN_RIGHT: ("[", ")"), OPEN: ("(", ")"), CLOSED: ("[", "]")}


def describe(table: Histograms) -> Iterator[str]:
    """This runs Python for every bucket."""
    buckets = spell_out(table.compacted(), as_text=True)
    offsets, columns = buckets.offsets, buckets[1:]
    for totals, first, end in zip(table.totals, offsets, offsets[1:], strict=False):
        parts = [f"count:{format_general(totals[COUNT])}", f"sum:{format_general(totals[SUM])}"]
        for lower, upper, count, rule in zip(*(column[first:end] for column in columns), strict=True):
            opening, closing = _BRACKETS[rule]
            parts.append(
                f"{opening}{format_general(lower)},{format_general(upper)}{closing}:{format_general(count)}"
            )
        yield "{" + ", ".join(parts) + "}"
