"""Settings of the guard. Costs are in seconds of work, as priced in prices.py."""

import ipaddress
from datetime import timedelta
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from promlake.common.units import MIB, ByteSize, Duration

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ClientLimits(BaseModel):
    """Other budgets for the clients that match every one of the first four fields that is set."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    identity: str | None = Field(default=None, description="The name of a token or of a basic-auth user.")
    address: str | None = Field(default=None, description="An IP address, or a network such as 10.0.0.0/8.")
    user: str | None = Field(default=None, description="A Grafana login.")
    dashboard: str | None = Field(default=None, description="A Grafana dashboard's UID.")

    unlimited: bool = Field(default=False, description="Exempt from all budgets, the global ones too.")
    lookup_rate: _Positive | None = None
    lookup_burst: _Positive | None = None
    query_rate: _Positive | None = None
    query_burst: _Positive | None = None
    alert_rate: _Positive | None = None
    alert_burst: _Positive | None = None

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address is not None:
            ipaddress.ip_network(address, strict=False)
        return address

    @model_validator(mode="after")
    def _check_names_a_client(self) -> Self:
        if (self.identity, self.address, self.user, self.dashboard) == (None, None, None, None):
            raise ValueError("say which clients this is for, with identity, address, user or dashboard")
        return self


class BlockedRead(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pattern: str = Field(
        min_length=1,
        description="An RE2 expression, searched for in a read's text and in each of its selectors, "
        'printed like `{__name__="up",job!="a"}`: sorted, with double quotes and no spaces.',
    )
    reason: str = Field(default="", description="Shown to the client.")

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        # Most commands load the settings and never need RE2.
        from promlake.common.regex_process import describe

        if isinstance(reason := describe([pattern]), str):
            raise ValueError(f"not a regular expression: {reason}")
        return pattern


class GuardSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    max_lookup_series: int = Field(
        default=100_000, ge=1, description="The most series that /api/v1/series returns without a `limit`."
    )
    max_reply_series: int = Field(
        default=500_000, ge=1, description="The most series in a JSON reply, whatever its `limit`."
    )
    max_reply_points: int = Field(default=50_000_000, ge=1, description="The most points in a query's reply.")
    max_reply_size: ByteSize = Field(
        default=4096 * MIB,
        gt=0,
        description="The most bytes in a reply before compression, or in a rule's labels. Reaching it "
        "midway resets the connection.",
    )
    max_query_series: int = Field(
        default=20_000_000, ge=1, description="The most series that the selectors of one read may touch."
    )
    max_query_samples: int = Field(
        default=10_000_000_000,
        ge=1,
        description="The most samples that one read may scan or compute for subqueries.",
    )
    read_memory: ByteSize = Field(
        default=0,
        description="Memory for all reads, SQL included. Unset or 0, it shrinks as active series need room.",
    )
    max_query_memory: ByteSize = Field(default=0, description="Memory for one read. 0 means the default.")
    query_timeout: Duration = Field(
        default=timedelta(minutes=2),
        gt=timedelta(0),
        description="The longest that a read may run. A request's `timeout` can only shorten it.",
    )
    queue_timeout: Duration = Field(
        default=timedelta(minutes=10),
        gt=timedelta(0),
        description="The longest that a read may wait for its turn. A request's `timeout` covers this too.",
    )
    slow_reader_timeout: Duration = Field(
        default=timedelta(seconds=30),
        gt=timedelta(0),
        description="A client that takes none of its reply for this long, or falls this far behind "
        "128 KiB a second, is cut off.",
    )

    max_concurrent_reads: int = Field(
        default=0,
        ge=0,
        le=1024,
        description="How many medium and how many large reads each foreground lane runs. 0 means one per "
        "core, at least 2, doubled on query nodes.",
    )
    max_queued_reads: int = Field(
        default=512,
        ge=1,
        description="How many reads of each size may wait in a lane before its busiest client is refused.",
    )

    lookup_rate: _Positive = Field(
        default=0.25, description="Seconds of work that a client's lookups may cost each second."
    )
    lookup_burst: _Positive = Field(
        default=20, description="Seconds of work that a client's lookups may cost at once."
    )
    query_rate: _Positive = Field(
        default=4, description="Seconds of work that a client's queries may cost each second."
    )
    query_burst: _Positive = Field(
        default=300, description="Seconds of work that a client's queries may cost at once."
    )
    alert_rate: _Positive = Field(
        default=4, description="Seconds of work that a client's Grafana alerts may cost each second."
    )
    alert_burst: _Positive = Field(
        default=300, description="Seconds of work that a client's Grafana alerts may cost at once."
    )
    global_budget_factor: float = Field(
        default=4,
        ge=1,
        allow_inf_nan=False,
        description="All clients together may spend this many times the default budget of one.",
    )
    cheap_lookup_cost: float = Field(
        default=0.05,
        ge=0,
        description="A lookup that costs fewer seconds of work, and is not wide, passes on an empty budget.",
    )
    wide_read_series: int = Field(
        default=10_000,
        ge=1,
        description='A read is wide when catch-all selectors, such as {le!=""}, touch more series than this.',
    )
    wide_read_share: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="Wide reads have budgets of their own, this share of the others' size, "
        "and background reads use this share of one core while other requests arrive.",
    )
    repeat_delay: Duration = Field(
        default=timedelta(milliseconds=500),
        description="How long replies are held back in a flood of lookups, or for an address or "
        "identity that is refused more than 10 times a second after its first 100. 0 never holds them.",
    )
    rate_limits_observe_only: bool = Field(
        default=False,
        description="Serve what the budgets would refuse, and log it as `would refuse`. "
        "Caps, queues and blocked_reads still hold.",
    )
    client_limits: tuple[ClientLimits, ...] = Field(
        default=(), description="Other budgets for some clients. The first entry that matches applies."
    )
    blocked_reads: tuple[BlockedRead, ...] = Field(
        default=(),
        description="Patterns of selectors, queries and SQL statements to refuse. Rules are exempt.",
    )
    slow_query_threshold: Duration = Field(
        default=timedelta(seconds=10),
        description="Longer reads are logged as `slow query:` and JSON, with status/running_queries' "
        "fields and an `outcome`. 0 logs none.",
    )

    @property
    def max_sql_processes(self) -> int:
        """0 means no limit. A server's settings work it out from `memory_limit`."""
        return 0
