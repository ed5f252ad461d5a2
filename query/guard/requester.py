"""Who is asking: what the manual calls a client."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .view import View

# Headers are kept in tables and logs, so their size must not be the client's choice.
_MAX_HEADER_CHARACTERS = 200

ClientKey = tuple[str, str, str]


@dataclass(frozen=True, slots=True)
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

    @classmethod
    def from_headers(
        cls,
        address: str,
        identity: str,
        headers: Mapping[str, str],
        accepts_gzip: bool = False,
        view: View | None = None,
    ) -> Requester:
        """`headers` must answer to lower-case names."""

        def header(name: str) -> str:
            return headers.get(name, "")[:_MAX_HEADER_CHARACTERS]

        return cls(
            address=address,
            identity=identity,
            user=header("x-grafana-user"),
            dashboard=header("x-dashboard-uid"),
            dashboard_title=header("x-dashboard-title"),
            panel=header("x-panel-id"),
            panel_title=header("x-panel-title"),
            rule=header("x-rule-name"),
            is_alert=header("fromalert").lower() == "true",
            accepts_gzip=accepts_gzip,
            view=view,
        )

    @property
    def key(self) -> ClientKey:
        """Requests with one key share their budgets."""
        return self.identity or self.address, self.user, self.dashboard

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
