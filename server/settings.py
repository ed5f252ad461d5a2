"""Every setting, in one flat model."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from promlake.common.container import container_memory_bytes
from promlake.common.errors import BadInputError
from promlake.common.units import KIB, MIB, ByteSize, Duration
from promlake.ingest.settings import IngestSettings
from promlake.query.cluster.settings import RaySettings
from promlake.query.engine.settings import EngineSettings
from promlake.query.guard.settings import GuardSettings
from promlake.query.sql.settings import SqlSettings
from promlake.rules.settings import RuleSettings
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.settings import RetentionOverride, StoreSettings

from .memory_plan import LEAST_SQL_BYTES, SIZED_SETTINGS, MemoryPlan

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.?)*+)):([0-9]{1,5})", re.ASCII)


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if found is None or int(found[3]) > 65535:
        raise ValueError(
            f"{address[:100]!r} is not a host and port, like 127.0.0.1:9201, [::1]:9201 or :9201"
        )
    return found[1] or found[2], int(found[3])


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_path(path: object) -> object:
    if isinstance(path, str) and (not path.strip() or "\0" in path):
        raise ValueError(f"{path[:100]!r} is not a path")
    return path


def _check_host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError("write only a host's name, like metrics.example.com, without a scheme or a port")
    return name


def _level_name(level: object) -> str:
    name = str(level).strip().lower()
    return "warning" if name == "warn" else name


_Path = Annotated[Path, BeforeValidator(_check_path)]


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    data_dir: _Path = Field(
        default=Path("promlake-data"), description="The data directory, which is created if missing."
    )
    listen: Annotated[str, AfterValidator(_check_address)] = Field(
        default="127.0.0.1:9201",
        description="The host and port to serve on. `:9201` means every interface, and port 0 any free port.",
    )
    memory_limit: ByteSize = Field(
        default=0,
        description="The memory that all the server's processes stay within. 0 means the container's "
        "limit, or the machine's memory.",
    )
    enable_admin_api: bool = Field(
        default=False, description="Allow deleting series and taking snapshots, under /api/v1/admin/tsdb/."
    )
    auth_file: _Path | None = Field(
        default=None,
        description="A YAML file of clients, their secrets and their scopes. Without it, anyone may do "
        "anything.",
    )
    allowed_hosts: list[Annotated[str, AfterValidator(_check_host_name)]] = Field(
        default=[],
        description="Further names by which clients reach this server. Others are then refused, as they "
        "always are on loopback without authentication.",
    )
    tls_cert_file: _Path | None = Field(
        default=None, description="A PEM certificate, followed by its chain. With it, only HTTPS is served."
    )
    tls_key_file: _Path | None = Field(
        default=None, description="The private key, unless it is in the certificate's file."
    )
    max_request_size: ByteSize = Field(
        default=10 * MIB, ge=KIB, description="The largest body of any request other than a write."
    )
    shutdown_timeout: Duration = Field(
        default=timedelta(seconds=15), description="How long requests in hand may run on after SIGTERM."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level_name)] = Field(
        default="info", description="The least severe messages to log."
    )

    @model_validator(mode="after")
    def _check_key_has_certificate(self) -> Self:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file is set without tls_cert_file; set both to serve HTTPS")
        return self


# pydantic lists the fields of the last base first.
class Settings(
    RaySettings,
    RuleSettings,
    SqlSettings,
    GuardSettings,
    EngineSettings,
    IngestSettings,
    BucketSettings,
    StoreSettings,
    ServerSettings,
):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @property
    def memory_plan(self) -> MemoryPlan:
        given = {name: getattr(self, name) for name in SIZED_SETTINGS if name in self.model_fields_set}
        defaults = {name: Settings.model_fields[name].default for name in SIZED_SETTINGS}
        return MemoryPlan(
            self.memory_limit,
            # Where the default is 0, that value asks for the plan's.
            {name: size for name, size in given.items() if size or defaults[name]},
            defaults,
            self.role,
            relabels=bool(self.write_relabel_configs),
            merges_replicas=bool(self.ha_replica_label),
        )

    @property
    def max_series_in_memory(self) -> int:
        return self.memory_plan.max_series

    @property
    def max_sql_processes(self) -> int:
        """Their memory is counted only after they have grown, so all must fit at their largest."""
        largest_bytes = min(self.sql_max_memory, max(self.max_query_memory, LEAST_SQL_BYTES))
        return max(self.read_memory // largest_bytes, 1)

    def fitted_to_memory(self, active_series: int = 0) -> Self:
        """A copy with the plan's sizes, which do not count as set. Raises ConfigError if they cannot fit."""
        limited = self.model_copy(update={"memory_limit": self.memory_limit or container_memory_bytes()})
        plan = limited.memory_plan
        plan.check()
        given = self.model_fields_set - (set(SIZED_SETTINGS) - set(plan.given))
        return self.model_construct(given, **dict(limited) | plan.sizes(active_series))

    @model_validator(mode="before")
    @classmethod
    def _drop_replica_label_in_a_pair(cls, given: Any) -> Any:
        """With the label that the Prometheus Operator adds, a pair's series would be counted twice."""
        if isinstance(given, dict) and given.get("writer_group"):
            return {"ha_replica_label": "prometheus_replica", **given}
        return given

    @field_validator("external_url")
    @classmethod
    def _drop_credentials(cls, url: str | None) -> str | None:
        """It goes into the links and texts of alerts."""
        return url and re.sub(r"(?s)(?<=://).*@", "", url)

    @field_validator("advertise_url")
    @classmethod
    def _refuse_credentials(cls, url: str | None) -> str | None:
        """It is published in the bucket, and named in warnings."""
        if url and "@" in url:
            raise ValueError("write it without credentials; query nodes show writer_token_file")
        return url

    @field_validator("retention_overrides")
    @classmethod
    def _check_selectors(cls, overrides: tuple[RetentionOverride, ...]) -> tuple[RetentionOverride, ...]:
        """Here, because storage knows no PromQL. The parser is slow to import, so only if there are any."""
        for override in overrides:
            from promlake.query.promql.parser import parse_selector

            try:
                parse_selector(override.selector)
            except BadInputError as error:
                raise ValueError(f"{override.selector[:100]!r} is not a selector: {error}") from None
        return overrides


# A reload applies all the others.
FIXED_AT_START = (
    "data_dir",
    "listen",
    "memory_limit",
    *(name for name in StoreSettings.model_fields if "active_series" not in name),
    *BucketSettings.model_fields,
    *EngineSettings.model_fields,
    *RaySettings.model_fields,
)
