"""PromQL, SQL and the guard in front of both.

For use from Python: `connect` opens a data directory in DuckDB, and `Client` talks to a server.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client.client import Client
    from .sql.connection import connect

__all__ = ["Client", "connect"]


def __getattr__(name: str) -> object:
    # On demand, so that the server starts without DuckDB and Polars.
    if name == "connect":
        from .sql.connection import connect

        return connect
    if name == "Client":
        from .client.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
