"""Finds where a rule left off from what it stored, for a server that has no saved state."""

import math
from typing import NamedTuple

import numpy as np

from promlake.common.units import SECOND_MS
from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp
from promlake.query.meter import Meter
from promlake.storage.read.reader import Reader

from . import last_samples
from .alerts import Alert, Alerts
from .evaluator import Evaluator
from .files import AlertSpec
from .inputs import Rule
from .templates.values import AlertData


class Recovered(NamedTuple):
    """`time_ms` is its last evaluation of which everything is stored."""

    time_ms: int
    active: Alerts


def recover(
    rule: Rule, reader: Reader, meter: Meter, span_ms: tuple[int, int], evaluator: Evaluator
) -> Recovered | None:
    spec = rule.spec
    fixed = {name: value for name, value in spec.labels.items() if "{{" not in value}
    fixed[METRIC_NAME] = rule.metrics[-1]
    if isinstance(spec, AlertSpec):
        fixed["alertname"] = spec.name
    selection = reader.select(
        [[Matcher(name, MatchOp.EQUAL, value) for name, value in fixed.items()]], *span_ms
    )
    found = last_samples.no_samples(len(selection))
    # Nearly all are found in the first span, which is far cheaper to read.
    for start_ms in (max(span_ms[1] - 3 * rule.group.interval_ms, span_ms[0]), span_ms[0]):
        unfound = np.flatnonzero(found[:, last_samples.SAMPLE_COUNT] == 0)
        last_samples.read_newest(
            selection, last_samples.runs_of(unfound), (start_ms, span_ms[1]), meter, found
        )
    rows = np.flatnonzero((found[:, last_samples.SAMPLE_COUNT] > 0) & ~last_samples.is_ended(found))
    if not len(rows):
        return None
    times_ms = found[rows, last_samples.NEWEST_MS] + rule.group.query_offset_ms
    if not isinstance(spec, AlertSpec):
        return Recovered(int(times_ms.min()), {})
    alerts = {}
    seconds = found[rows, last_samples.LAST_CELL].view(np.float64).tolist()
    for labels, since, time_ms in zip(
        selection.labels.take(rows).to_dicts(), seconds, times_ms.tolist(), strict=True
    ):
        if math.isfinite(since):
            del labels[METRIC_NAME]
            # The value is in whole seconds, and the group's phase gives the rest.
            active_ms = int(since) * SECOND_MS
            active_ms += (time_ms - active_ms) % math.gcd(rule.group.interval_ms, SECOND_MS)
            fired_ms = active_ms + spec.for_ms if time_ms - active_ms >= spec.for_ms else None
            data = AlertData(
                labels,
                math.nan,
                evaluator.settings.external_labels,
                evaluator.external_url,
                lambda text: [],
                time_ms,
            )
            annotations = {
                name: template.expand(data) for name, template in spec.annotation_templates.items()
            }
            alert = Alert(labels, annotations, math.nan, active_ms, fired_ms)
            alerts[alert.key] = alert
    return Recovered(int(times_ms.max()), alerts)
