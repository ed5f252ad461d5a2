"""Which of an open interval's results are kept from the store, and how others read them meanwhile."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from promlake.model.labels import LabelRows
from promlake.query.engine.provisional import Layer

from .assumptions import Assumption
from .doubts import ONLY_ELSEWHERE, PARTIAL, any_unreadable, in_doubt
from .files import AlertSpec
from .inputs import Rule
from .output import SeriesSet
from .state import Interval, Provisional

_NO_LAYERS: Mapping[Assumption, Layer] = {}


def is_withheld(rule: Rule, interval: Interval, labels: LabelRows) -> NDArray[np.bool_]:
    if isinstance(rule.spec, AlertSpec):
        return in_doubt(labels, interval.withheld)
    # A stored value can never be corrected, so recorded ones wait on the least suspicion.
    return in_doubt(labels, [doubt.widened() for doubt in interval.withheld])


def provisional_of(rule: Rule, interval: Interval, before: dict[Assumption, SeriesSet]) -> Provisional:
    def is_unstored(labels: LabelRows) -> NDArray[np.bool_]:
        return is_withheld(rule, interval, labels) | interval.needs_storing

    if interval.withheld == ONLY_ELSEWHERE and not interval.needs_storing:
        return Provisional(interval.time_ms, interval.read_ms, interval.withheld, _NO_LAYERS)
    layers: dict[Assumption, Layer] = {}
    for assumption, output in (interval.outputs or {}).items():
        previous = before.get(assumption, before.get(Assumption.NONE))
        batches = output.batches(previous, interval.read_ms, is_unstored)
        is_partial = PARTIAL in interval.withheld or any_unreadable(interval.withheld)
        layers[assumption] = Layer(interval.read_ms, batches, is_partial)
    return Provisional(interval.time_ms, interval.read_ms, interval.withheld, layers)
