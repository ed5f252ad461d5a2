"""The filters of a query that the reader can apply exactly, to read less. DuckDB applies the rest."""

import operator
from datetime import date
from typing import Any

from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix

from promlake.common.units import DAY_MS, MAX_TIME_MS, MIN_TIME_MS

from .scan_request import ALL_HOURS, Test

_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EPOCH = date(1970, 1, 1)
# A list of values becomes a regular expression, whose size is limited.
_LONGEST_LIST_CHARACTERS = 2000


class Filters:
    """`tests` name columns, and not yet their labels."""

    def __init__(self) -> None:
        self.scan: int | None = None
        self.span_ms = (MIN_TIME_MS, MAX_TIME_MS)
        self.hours = list(ALL_HOURS)
        self.tests: list[tuple[str, Test, list[str]]] = []

    def add(self, predicate: Node) -> bool:
        """False if it is not of a kind that the reader applies."""
        match predicate:
            case Binary(op="AND", left=left, right=right):
                return self.add(left) and self.add(right)
            case Binary(op="=", left=Col(parts=("scan",)), right=Lit(value=int(number))):
                self.scan = number
            case Binary(op=op, left=Col(parts=("hour",)), right=Lit(value=int(value))) if op in _COMPARISONS:
                self.hours = [hour for hour in self.hours if _COMPARISONS[op](hour, value)]
            case Binary(op=op, left=Col(parts=("ts",)), right=Lit(value=int(time_us))):
                return self._compare_time(op, -(-time_us // 1000), time_us // 1000)
            case Binary(op=op, left=Col(parts=("date",)), right=Lit(value=date() as day)):
                first_ms = (day - _EPOCH).days * DAY_MS
                return date.min < day < date.max and self._compare_time(op, first_ms, first_ms + DAY_MS - 1)
            case Binary(op="!=", left=Col(parts=(column,)), right=Lit(value=str(value))) if _is_label(column):
                return self._test(column, Test.NONE_OF, [value] if column == "metric" else [value, ""])
            case Postfix(op=op, operand=Col(parts=(column,))) if _is_label(column) and column != "metric":
                return self._test(column, Test.ONE_OF if op == "IS NULL" else Test.NONE_OF, [""])
            case _:
                column, values = _alternatives(predicate)
                return _is_label(column) and "" not in values and self._test(column, Test.ONE_OF, values)
        return True

    def _test(self, column: str, test: Test, values: list[str]) -> bool:
        self.tests.append((column, test, values))
        return sum(map(len, values)) <= _LONGEST_LIST_CHARACTERS

    def _compare_time(self, op: str, first_ms: int, last_ms: int) -> bool:
        """With a constant that equals the times from `first_ms` to `last_ms`."""
        start_ms = {"=": first_ms, ">=": first_ms, ">": last_ms + 1}.get(op, MIN_TIME_MS)
        end_ms = {"=": last_ms, "<=": last_ms, "<": first_ms - 1}.get(op, MAX_TIME_MS)
        self.span_ms = (max(self.span_ms[0], start_ms), min(self.span_ms[1], end_ms))
        return op != "!="


def _is_label(column: str) -> bool:
    return column == "metric" or column.startswith("promlake_label_")


def _alternatives(predicate: Node) -> tuple[str, list[Any]]:
    """The column and the values of one of which it must be. No column if it says anything else."""
    match predicate:
        case Binary(op="=", left=Col(parts=(column,)), right=Lit(value=value)):
            return column, [value]
        case In(operand=Col(parts=(column,)), values=values):
            texts = [each.value for each in values if isinstance(each, Lit) and isinstance(each.value, str)]
            return column if len(texts) == len(values) else "", texts
        case Binary(op="OR", left=left, right=right):
            (column, some), (other, more) = _alternatives(left), _alternatives(right)
            return column if column == other else "", some + more
    return "", []
