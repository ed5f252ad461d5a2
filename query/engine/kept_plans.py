"""Which plans are worth keeping, and whether a kept one fits a later run of its query."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from promlake.common import work
from promlake.common.cache import Cache
from promlake.common.errors import PromlakeError
from promlake.common.lazy import lazy
from promlake.model.labels import MOST_PACKED_SETS
from promlake.query.meter import Meter
from promlake.query.promql.nodes import Expr, Subquery, VectorSelector, walk

from .context import Source
from .operators.windows import adds_long_windows
from .plan import Plan
from .planner import MAY_READ_TO_PLAN
from .timing import Timing

# One result or plan may not push out all the others.
LARGEST_SHARE = 0.25
_ENTRY_BYTES = 600
# Plans of more series than this leaves room for would hardly fit.
_SERIES_BYTES = 64
# More labels are copied only once the series have been the same twice, or churn would waste every copy.
_CHEAP_CELLS = 1 << 16
# A plan slices its steps for about as many samples as it first met.
_SAMPLES_TO_SPARE = 100_000


class PlanKey(NamedTuple):
    """`query` is the same only for the same expression, seen through the same view.

    `size_bytes` is that of the key and the expression, unless someone else keeps them anyway.
    """

    query: Hashable
    size_bytes: int = 0


class Kept(NamedTuple):
    """Without a `plan`, it only tells that the query has run. `series` is a digest of what it selected."""

    series: int | None = None
    plan: Plan | None = None
    is_refused: bool = False  # For as long as it selects those series.
    # These hold an `id` in the key, and say what the plan was made for.
    expr: Expr | None = None
    samples: int = 0
    subquery_steps: Sequence[int] = ()


class PlanSlot:
    """One run's access to what is kept for its query."""

    # What the run has selected.
    sources: Sequence[Source]

    def __init__(self, cache: Cache[Kept], key: PlanKey, expr: Expr, timing: Timing) -> None:
        grid = timing.grid
        adds_long = any(adds_long_windows(name, grid.size) for name in expr.calls)
        self._key = key.query, timing.lookback_ms, grid.is_instant, grid.step_ms, grid.size > 1, adds_long
        self._cache, self._expr, self._timing = cache, expr, timing
        self._key_bytes = _ENTRY_BYTES + key.size_bytes
        self._room_bytes = cache.budget_bytes * LARGEST_SHARE - self._key_bytes
        self._earlier = cache.get(self._key)

    def kept(self) -> Plan | None:
        earlier = self._earlier
        if earlier is None or earlier.plan is None or earlier.series != self._series:
            return None
        if self._samples > 2 * earlier.samples + _SAMPLES_TO_SPARE:
            return None
        if earlier.subquery_steps and earlier.subquery_steps != self._steps():
            return None
        return earlier.plan

    def offer(self, plan: Plan, meter: Meter) -> None:
        """After its first run. Its labels may not fit or be out of reach, which must not cost the answer."""
        held_bytes = meter.memory_bytes
        try:
            if 2 * (held_bytes + self._room_bytes) < meter.memory_limit_bytes:
                self._consider(plan)
        except (
            PromlakeError,
            work.StartAgain,
        ):  # A read that must stop is told again at its next checkpoint.
            meter.release(meter.memory_bytes - held_bytes)

    def _consider(self, plan: Plan) -> None:
        """A few series are planned quickly, and often asked for only once."""
        earlier = self._earlier
        if earlier is None and self._series_count <= MOST_PACKED_SETS:
            self._put(Kept())
        elif self._series is not None:
            are_steady = earlier is not None and earlier.series == self._series
            if not are_steady and plan.labels.size * len(plan.labels.names) > _CHEAP_CELLS:
                self._put(Kept(self._series))
            elif not (are_steady and earlier and earlier.is_refused):
                self._keep(plan)

    def refuse(self) -> None:
        self._earlier = Kept(self._series, is_refused=True)
        self._put(self._earlier)

    def _keep(self, plan: Plan) -> None:
        size_bytes = plan.detach(self.sources, self._room_bytes) if _can_move(self._expr) else None
        if size_bytes is None:
            self.refuse()
            return
        steps = self._steps()
        kept = Kept(self._series, plan, False, self._expr, self._samples, steps if len(steps) > 1 else ())
        self._put(kept, size_bytes)

    def _put(self, kept: Kept, size_bytes: int = 0) -> None:
        if size_bytes <= self._room_bytes:
            self._cache.put(self._key, kept, self._key_bytes + size_bytes)

    def _steps(self) -> list[int]:
        return self._timing.step_counts(self._expr, self._timing.grid)

    @property
    def _series_count(self) -> int:
        return sum([source.selection.size for source in self.sources])

    @property
    def _samples(self) -> int:
        return sum([source.resolution.samples for source in self.sources])

    @lazy
    def _series(self) -> int | None:
        """None if no plan for them is kept. Python's hash of bytes has 64 bits and a secret key."""
        if self._series_count * _SERIES_BYTES > self._room_bytes:
            return None
        digests = []
        for source in self.sources:
            if source.resolution.spans:
                return None
            digests.append((hash(source.selection.fingerprints.tobytes()), source.has_histograms))
        return hash(tuple(digests))


def _can_move(expr: Expr) -> bool:
    """Whether its plan is the same at any time."""
    return expr.calls.isdisjoint(MAY_READ_TO_PLAN) and not any(
        isinstance(node, VectorSelector | Subquery) and node.at is not None for node in walk(expr)
    )
