"""Limits on SQL sent over HTTP."""

from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field

from promlake.common.units import GIB, MIB, ByteSize, Duration


class SqlSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    sql_timeout: Duration = Field(
        default=timedelta(minutes=1),
        gt=timedelta(0),
        description="How long one SQL query may run without giving rows.",
    )
    sql_max_memory: ByteSize = Field(
        default=1024 * MIB, ge=256 * MIB, description="Memory for one SQL query's process."
    )
    sql_max_spill: ByteSize = Field(
        default=4 * GIB, description="Room in TMPDIR for one SQL query, but at most half of what is free."
    )
    sql_max_rows: int = Field(
        default=0,
        ge=0,
        description="Rows at which a SQL reply is cut. Unset or 0, only JSON is cut, at 1,000,000.",
    )
    sql_threads: int = Field(default=2, ge=1, le=256, description="Threads for one SQL query.")
    sql_worker_idle_time: Duration = Field(
        default=timedelta(minutes=5),
        description="How long an idle SQL worker is kept.",
    )
