"""Metrics about rule groups, and about the senders that they wait for."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge

from promlake.common.units import MINUTE_MS, SECOND_MS, format_time

from .overdue import Overdue

LAG_METRIC = "promlake_sender_lag_seconds"
# A sample that is overdue by less is merely on its way.
_LAGGING_MS = 30 * SECOND_MS
# Some series always end without a stale marker, and they are no lag.
_IGNORED_SHARE = 0.05
_LOG_EVERY_MS = MINUTE_MS
_NAMED_NODES = 5

log = logging.getLogger(__name__)


class GroupMetrics:
    """Each has the label `rule_group`, the group's name, or `file;name` where groups share one."""

    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"promlake_rule_{name}", text, ["rule_group"], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"promlake_rule_{name}", text, ["rule_group"], registry=registry)

        self.evaluations = counter("evaluations", "Rule evaluations.")
        self.failures = counter("evaluation_failures", "Rule evaluations that failed.")
        self.missed = counter("group_missed_intervals", "Intervals whose results were never stored.")
        self.duration = gauge("group_last_duration_seconds", "How long the group's last evaluation took.")
        self._lag = gauge("group_lag_seconds", "How overdue the group's next evaluation is.")
        self.unsettled = gauge(
            "group_unsettled_seconds", "The age of its oldest result that is not stored yet."
        )
        self._names: set[str] = set()

    def show_only(self, lag_seconds: Mapping[str, Callable[[], float]]) -> None:
        """Its keys are the groups' labels."""
        old_names, self._names = self._names, set(lag_seconds)
        counters = self.evaluations, self.failures, self.missed
        for metric in (*counters, self.duration, self._lag, self.unsettled):
            for name in old_names - self._names:
                metric.remove(name)
            for name in self._names:
                metric.labels(name)
        for name, function in lag_seconds.items():
            self._lag.labels(name).set_function(function)


class SenderReport:
    """Tells the log and the metrics who is awaited."""

    def __init__(self, registry: CollectorRegistry | None) -> None:
        self._lag = Gauge(
            LAG_METRIC, "How overdue over 5% of the series that rules read are.", registry=registry
        )
        self._lagging_nodes = Gauge(
            "promlake_sender_lagging_nodes", "Nodes whose samples are over 30 s overdue.", registry=registry
        )
        self._logged: set[str] = set()
        self._log_at_ms = 0

    def update(self, found: Sequence[Overdue], live_count: int, now_ms: int) -> None:
        late = [each for each in found if len(each.keys)]
        due_ms = np.concatenate([np.empty(0, np.int64), *(each.due_ms for each in late)])
        ignored = int(live_count * _IGNORED_SHARE)
        lag_ms = now_ms - np.partition(due_ms, ignored)[ignored] if ignored < len(due_ms) else 0
        self._lag.set(max(lag_ms, 0) / SECOND_MS)
        before_ms = now_ms - _LAGGING_MS
        lagging = (each.nodes() for each in late if each.earliest_due_ms < before_ms)
        nodes = {node: at for each in lagging for node, at in each.items() if at < before_ms}
        self._lagging_nodes.set(len(nodes))
        if nodes.keys() - self._logged and now_ms >= self._log_at_ms:
            names = sorted(nodes, key=lambda node: (node in self._logged, nodes[node]))[:_NAMED_NODES]
            log.warning(
                "Samples are overdue from %s%s. Results of rules that they could change are provisional",
                ", ".join(f"{name[:200]} since {format_time(nodes[name])}" for name in names),
                f" and {len(nodes) - len(names)} more" if len(nodes) > len(names) else "",
            )
            self._logged, self._log_at_ms = set(nodes), now_ms + _LOG_EVERY_MS
        elif self._logged and not nodes:
            log.info("Rules no longer wait for any sender")
            self._logged = set()
