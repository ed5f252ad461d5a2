"""Decides when each alert is sent, and how long Alertmanager is told to believe it."""

from collections.abc import Iterable
from urllib.parse import quote_plus

from promlake.common.units import MINUTE_MS, format_time, milliseconds

from .alerts import Alert, AlertKey
from .files import GroupSpec, RuleSpec
from .notifier import Notifier
from .settings import RuleSettings
from .state import Announced, RuleState

# A resolution is repeated for this long, as in Prometheus.
RESOLVED_REPEAT_MS = 15 * MINUTE_MS


class Announcer:
    def __init__(self, notifier: Notifier, settings: RuleSettings, external_url: str) -> None:
        self._notifier = notifier
        self._external_url = external_url
        self._external_labels = {name: value for name, value in settings.external_labels.items() if value}
        self._max_hold_ms = milliseconds(settings.rule_max_hold)
        # As long as an interval may run again, and show an alert that has been sent already.
        self._remember_ms = self._max_hold_ms + milliseconds(settings.rule_outage_tolerance)
        self.resend_ms = milliseconds(settings.alert_resend_delay)

    def announce(
        self, group: GroupSpec, rule: RuleSpec, state: RuleState, now_ms: int, *, is_current: bool
    ) -> None:
        """Send what is new, or due again.

        A state that is not current may be overturned by a later interval, or already has been on a second
        promlake. Of that, only what would otherwise expire is sent.
        """
        if not (state.active or state.announced or state.ended):
            return
        # Alertmanager resolves an alert at its end time, so that time must outlast a stop of promlake.
        # A rule that reads no series is a watchdog, which should expire soon after one.
        reserve_ms = self._max_hold_ms if rule.selectors else 0
        # A tenth early, or jitter would often put it off by a whole interval.
        repeat_before_ms = now_ms - self.resend_ms * 9 // 10 - (0 if is_current else reserve_ms)
        announced = dict(state.announced)
        if is_current and state.is_confirmed:
            self._follow(group, state, announced, now_ms)
        due = []
        for key, told in list(announced.items()):
            resolved_ms = told.alert.resolved_at_ms
            if resolved_ms is None:
                # Those of a failing rule are left to expire, as in Prometheus.
                is_wanted = state.is_confirmed
            else:
                is_wanted = is_current and (not told.sent_at_ms or now_ms - resolved_ms < RESOLVED_REPEAT_MS)
            if is_wanted and told.sent_at_ms <= repeat_before_ms:
                announced[key] = told._replace(sent_at_ms=now_ms)
                due.append(told.alert)
            elif resolved_ms is not None and now_ms - told.sent_at_ms > self._remember_ms:
                del announced[key]
        state.announced = announced
        if due:
            self._send(rule, due, now_ms + 4 * max(self.resend_ms, group.interval_ms) + reserve_ms)

    def _follow(
        self, group: GroupSpec, state: RuleState, announced: dict[AlertKey, Announced], now_ms: int
    ) -> None:
        """Bring `announced` in line with the rule's alerts. What must go at once is marked as never sent."""
        firing = {key: alert for key, alert in state.active.items() if alert.fired_at_ms is not None}
        # Alertmanager tells nobody of an alert that resolves while it is still being grouped.
        linger_until_ms = now_ms + self.resend_ms
        for key, alert in {**state.ended, **firing}.items():
            told, fired_ms = announced.get(key), alert.fired_at_ms or 0
            if told is not None and told.alert.resolved_at_ms is None:
                if key in firing:
                    announced[key] = told._replace(alert=alert._replace(fired_at_ms=told.alert.fired_at_ms))
            elif told is None or key in firing or fired_ms > (told.alert.resolved_at_ms or 0):
                is_late = key not in firing or fired_ms < (state.evaluated_ms or 0) - group.interval_ms
                until_ms = linger_until_ms if is_late else 0
                announced[key] = Announced(alert._replace(resolved_at_ms=None), 0, until_ms, False)
        for key, told in announced.items():
            if told.alert.resolved_at_ms is not None or not told.sent_at_ms:
                continue
            if not told.is_delivered:
                is_stuck = self._notifier.is_stuck(key)
                until_ms = linger_until_ms if is_stuck else told.firing_until_ms
                told = announced[key] = told._replace(firing_until_ms=until_ms, is_delivered=not is_stuck)
            if key not in firing and now_ms >= told.firing_until_ms:
                ended = state.ended.get(key)
                resolved_ms = (ended and ended.resolved_at_ms) or state.evaluated_ms or now_ms
                resolved_ms = max(resolved_ms, told.alert.fired_at_ms or 0)
                announced[key] = Announced(told.alert._replace(resolved_at_ms=resolved_ms), 0)
        state.ended = {
            key: alert
            for key, alert in state.ended.items()
            if key not in firing and announced[key].alert.resolved_at_ms is None
        }

    def withdraw(self, rule: RuleSpec, state: RuleState, now_ms: int) -> None:
        """Resolve the alerts of a rule that a reload has removed."""
        alerts = [told.alert for told in state.announced.values()]
        recent = [alert for alert in alerts if now_ms - (alert.resolved_at_ms or now_ms) < RESOLVED_REPEAT_MS]
        self._send(rule, recent, now_ms)

    def _send(self, rule: RuleSpec, alerts: Iterable[Alert], ends_ms: int) -> None:
        link = f"{self._external_url}/graph?g0.expr={quote_plus(rule.query)}&g0.tab=1"
        self._notifier.send(
            {
                alert.key: {
                    "labels": self._external_labels | alert.labels,
                    **({"annotations": alert.annotations} if alert.annotations else {}),
                    "startsAt": format_time(alert.fired_at_ms or alert.active_at_ms),
                    "endsAt": format_time(alert.resolved_at_ms or ends_ms),
                    "generatorURL": link,
                }
                for alert in alerts
            }
        )
