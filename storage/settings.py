"""What an operator can set about storage."""

from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field

from promlake.common.units import MIB, ByteSize, Duration


class RetentionOverride(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    selector: str = Field(description='A series selector, such as `{__name__=~".*_bucket"}`.')
    retention: Duration = Field(description="How long matching series are kept; 0 keeps them for ever.")


class StoreSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    retention: Duration = Field(
        default=timedelta(days=30),
        description="How long samples are kept; 0 keeps everything. The data directory remembers it, "
        "overriding the default.",
    )
    retention_overrides: tuple[RetentionOverride, ...] = Field(
        default=(),
        description="Other retentions for some series. "
        "The first match wins. The data directory remembers them; `[]` removes them.",
    )
    rollup_retention: Duration | None = Field(
        default=None,
        description="How long hourly rollups stay after their time, if that outlasts the samples; "
        "0 keeps them for ever. The data directory remembers it.",
    )
    retention_size: ByteSize | None = Field(
        default=None,
        description="The disk that promlake may take before deleting the oldest hours; 0 means no limit. "
        "With object_store it limits this writer's uploaded samples.",
    )
    # Senders never retry a refusal, so these leave room for all series of 7,500 nodes to be replaced at once.
    max_active_series: int = Field(
        default=30_000_000,
        ge=0,
        description="New series are refused while this many are active; 0 means no limit.",
    )
    max_active_series_per_job: int = Field(
        default=20_000_000, ge=0, description="The same limit for each value of the `job` label."
    )
    max_active_series_per_metric: int = Field(
        default=10_000_000, ge=0, description="The same limit for each metric."
    )
    active_series_window: Duration = Field(
        default=timedelta(minutes=20),
        ge=timedelta(seconds=1),
        description="A series is active until it is marked stale or silent for this long.",
    )
    head_samples: int = Field(
        default=4_000_000,
        ge=1,
        le=256_000_000,
        description="Samples held before a flush, at 20 bytes each. The head grows to two per "
        "active series, up to fourfold.",
    )
    sample_cache_size: ByteSize = Field(
        default=256 * MIB,
        description="Memory for decoded samples, footers and matched series. Overdue heads borrow from it.",
    )
    index_cache_size: ByteSize = Field(
        default=128 * MIB,
        description="Memory for the index of series, beyond what the series being written need.",
    )

    @property
    def max_series_in_memory(self) -> int:
        """0 means no limit. A server's settings work it out from `memory_limit`."""
        return 0
