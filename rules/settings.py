"""Settings for rule evaluation and for sending alerts."""

from datetime import timedelta
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from promlake.common.units import Duration


def _check_http_url(url: str) -> str:
    # The messages leave the URL out, since it may hold a password.
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise ValueError("its host or port is not valid; in a password, write / ? # as %2F %3F %23") from None
    if parts.scheme not in ("http", "https") or not has_host or " " in url:
        raise ValueError("expected a URL that starts with http:// or https://, like http://alertmanager:9093")
    return url.rstrip("/")


HttpUrl = Annotated[str, AfterValidator(_check_http_url)]


class RuleSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    rules: list[str] = Field(default=[], description="Prometheus rule files, as paths or globs.")
    fleet_rules: bool = Field(default=False, description="Also run the shipped alerts for a GPU fleet.")
    rule_interval: Duration = Field(
        default=timedelta(minutes=1),
        gt=timedelta(0),
        description="How often a rule group runs, unless it has its own `interval`.",
    )
    rule_query_offset: Duration = Field(
        default=timedelta(seconds=15),
        description="How far behind the clock rules read, so that samples can arrive, unless a group has "
        "`query_offset`.",
    )
    rule_max_hold: Duration = Field(
        default=timedelta(minutes=20),
        description="How long an overdue series is awaited by the alerts and recorded values that it "
        "could change. 0 never waits.",
    )
    rule_outage_tolerance: Duration = Field(
        default=timedelta(hours=1),
        description="After a stop up to this long, alerts keep their state and missed intervals are run.",
    )
    max_alerts_per_rule: int = Field(
        default=100_000, gt=0, description="An alerting rule with more results than this fails instead."
    )
    alertmanager_url: list[HttpUrl] = Field(
        default=[],
        description="Each Alertmanager to send alerts to, with `user:password@` for basic authentication.",
    )
    alertmanager_timeout: Duration = Field(
        default=timedelta(seconds=10), gt=timedelta(0), description="How long one request to it may take."
    )
    alert_resend_delay: Duration = Field(
        default=timedelta(minutes=1),
        gt=timedelta(0),
        description="How often a firing alert is sent again.",
    )
    alert_queue_capacity: int = Field(
        default=100_000,
        gt=0,
        description="Unsent alerts kept for each Alertmanager. Past it the oldest are dropped.",
    )
    external_labels: dict[str, str] = Field(
        default={}, description="Labels added to what leaves this server, unless it already has them."
    )
    external_url: HttpUrl | None = Field(
        default=None,
        description="Where people reach this server, for links in alerts. By default, the listening address.",
    )
