"""Who is asking: what the manual calls a client."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .view import View

# Headers are kept in tables and logs, so their size must not be the client's choice.
_MAX_HEADER_CHARACTERS = 200
_HEADERS = (
    *(b"x-grafana-user", b"x-dashboard-uid", b"x-dashboard-title", b"x-panel-id", b"x-panel-title"),
    *(b"x-rule-name", b"fromalert"),
)

ClientKey = tuple[str, str, str]


@dataclass(slots=True)
class Requester:
    """`identity` is an authenticated name, and `view` what it may see. The rest of it can be forged."""

    address: str = ""
    identity: str = ""
    user: str = ""
    dashboard: str = ""
    dashboard_title: str = ""
    panel: str = ""
    panel_title: str = ""
    rule: str = ""
    is_alert: bool = False
    accepts_gzip: bool = False
    view: View | None = None
    # Requests with one key share their budgets.
    key: ClientKey = field(init=False)

    def __post_init__(self) -> None:
        self.key = self.identity or self.address, self.user, self.dashboard

    @classmethod
    def from_headers(
        cls,
        address: str,
        identity: str,
        headers: Mapping[bytes, bytes],
        accepts_gzip: bool = False,
        view: View | None = None,
    ) -> Requester:
        """`headers` must answer to lower-case names."""
        user, dashboard, dashboard_title, panel, panel_title, rule, from_alert = [
            headers[name][:_MAX_HEADER_CHARACTERS].decode("latin-1") if name in headers else ""
            for name in _HEADERS
        ]
        named = user, dashboard, dashboard_title, panel, panel_title, rule
        return cls(address, identity, *named, from_alert.lower() == "true", accepts_gzip, view)

    @property
    def name(self) -> str:
        """The key, for people."""
        details = (("user", self.user), ("dashboard", self.dashboard))
        return ", ".join([self.key[0], *(f"{what} {value}" for what, value in details if value)])

    def describe(self) -> dict[str, str]:
        return {
            "address": self.address,
            "identity": self.identity,
            "user": self.user,
            "dashboard": self.dashboard,
            "dashboardTitle": self.dashboard_title,
            "panel": self.panel,
            "panelTitle": self.panel_title,
            "rule": self.rule,
        }
