"""The times at which an expression is evaluated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from promlake.common.errors import BadInputError
from promlake.query.promql.binding import bind
from promlake.query.promql.nodes import Expr


@dataclass(frozen=True, slots=True)
class Grid:
    """`size` evenly spaced steps. A range query with one step still answers with a matrix."""

    start_ms: int
    step_ms: int
    size: int
    is_instant: bool = False
    overhang_ms: int = 0  # How far the requested end lies past the last step.

    @classmethod
    def instant(cls, time_ms: int) -> Grid:
        return cls(time_ms, 1, 1, is_instant=True)

    @classmethod
    def range(cls, start_ms: int, end_ms: int, step_ms: int) -> Grid:
        if end_ms < start_ms:
            raise BadInputError("end timestamp must not be before start time")
        if step_ms <= 0:
            raise BadInputError("the step must be at least one millisecond")
        intervals, overhang_ms = divmod(end_ms - start_ms, step_ms)
        return cls(start_ms, step_ms, intervals + 1, overhang_ms=overhang_ms)

    @property
    def end_ms(self) -> int:
        """The time of the last step."""
        return self.start_ms + (self.size - 1) * self.step_ms

    @property
    def requested_end_ms(self) -> int:
        return self.end_ms + self.overhang_ms

    def bind(self, expr: Expr) -> Expr:
        """The expression with this grid's `start()`, `end()`, `step()` and `range()` put in."""
        if not expr.query_functions:
            return expr
        try:
            return bind(expr, self.start_ms, self.requested_end_ms, 0 if self.is_instant else self.step_ms)
        except BadInputError as error:
            raise BadInputError(f'invalid parameter "query": {error}') from None

    def times_ms(self, shift_ms: int = 0) -> NDArray[np.int64]:
        first_ms = self.start_ms + shift_ms
        return np.arange(first_ms, first_ms + self.size * self.step_ms, self.step_ms, dtype=np.int64)

    def slices(self, max_steps: int) -> Iterator[Grid]:
        """Consecutive grids of about equal size that cover this one."""
        count = -(-self.size // max_steps)
        for number in range(count):
            first, end = self.size * number // count, self.size * (number + 1) // count
            yield Grid(self.start_ms + first * self.step_ms, self.step_ms, end - first, self.is_instant)
