"""Settings of the PromQL engine."""

from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field

from promlake.common.units import MIB, ByteSize, Duration


class EngineSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    lookback_delta: Duration = Field(
        default=timedelta(minutes=5),
        gt=timedelta(0),
        description="How far back an instant selector looks for a series' latest sample.",
    )
    default_subquery_step: Duration = Field(
        default=timedelta(minutes=1),
        gt=timedelta(0),
        description="The step of a subquery that names none, as in `x[1h:]`.",
    )
    query_threads: int = Field(
        default=0,
        ge=0,
        le=1024,
        description="Threads that one large query can keep busy. 0 means one per core.",
    )
    result_cache_size: ByteSize = Field(
        default=128 * MIB,
        description="Memory for reusing plans and results of queries. 0 turns that off.",
    )
    delayed_name_removal: bool = Field(
        default=False,
        description="Drop metric names only at the end of a query, like Prometheus's "
        "`promql-delayed-name-removal`.",
    )
