"""Settings for rule evaluation and for sending alerts."""

import base64
import ssl
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from promlake.common.secret_file import is_token, read_secret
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

    rules: list[str] = Field(default=[], description="Rule files or manifests, as paths or globs.")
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
    alertmanager_token_file: Path | None = Field(default=None, description="A bearer token for it.")
    alertmanager_password_file: Path | None = Field(
        default=None, description="The password of the `user@` in its URL."
    )
    alertmanager_ca_file: Path | None = Field(
        default=None, description="PEM certificates that vouch for it, instead of the usual ones."
    )
    alertmanager_cert_file: Path | None = Field(default=None, description="A PEM client certificate.")
    alertmanager_key_file: Path | None = Field(default=None, description="That certificate's key.")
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

    def alertmanager_credentials(self, url: str) -> tuple[str, str]:
        """An Authorization header and the secret in it, or two empty strings. Raises ValueError."""
        parts = urlsplit(url)
        if self.alertmanager_token_file:
            if parts.username or self.alertmanager_password_file:
                raise ValueError("give Alertmanager alertmanager_token_file or a user and password, not both")
            if not is_token(token := self._secret("alertmanager_token_file")):
                raise ValueError("alertmanager_token_file must hold one line of ASCII, without spaces")
            return f"Bearer {token}", token
        password = unquote(parts.password or "")
        if self.alertmanager_password_file:
            if password or not parts.username:
                raise ValueError("with alertmanager_password_file, alertmanager_url takes only a user and @")
            password = self._secret("alertmanager_password_file")
        if not parts.username:
            return "", ""
        return "Basic " + base64.b64encode(
            f"{unquote(parts.username)}:{password}".encode()
        ).decode(), password

    def alertmanager_tls(self) -> ssl.SSLContext:
        """Raises ValueError."""
        what = "alertmanager_ca_file"
        try:
            context = ssl.create_default_context(cafile=self.alertmanager_ca_file)
            # Go takes a private authority that lacks some extensions, and so should this.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            if self.alertmanager_cert_file:
                what = "alertmanager_cert_file and its key"
                # With no password given, OpenSSL would wait for one at the terminal.
                context.load_cert_chain(self.alertmanager_cert_file, self.alertmanager_key_file, password="")
        except OSError as error:
            reason = (
                "expected PEM, without a passphrase" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise ValueError(f"{what} cannot be used: {reason}") from None
        return context

    def _secret(self, name: str) -> str:
        try:
            return read_secret(getattr(self, name))
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None

    @model_validator(mode="after")
    def _check_alertmanager_files(self) -> Self:
        for url in self.alertmanager_url:
            self.alertmanager_credentials(url)
        if self.alertmanager_key_file and not self.alertmanager_cert_file:
            raise ValueError("alertmanager_key_file is set without alertmanager_cert_file; set both")
        if self.alertmanager_ca_file or self.alertmanager_cert_file:
            self.alertmanager_tls()
        return self
