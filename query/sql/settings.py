"""Limits on SQL sent over HTTP."""

from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field

from promlake.common.units import MIB, ByteSize, Duration


class SqlSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    sql_timeout: Duration = Field(
        default=timedelta(minutes=1), gt=timedelta(0), description="How long one SQL query may run."
    )
    sql_max_memory: ByteSize = Field(
        default=1024 * MIB, ge=256 * MIB, description="Memory for one SQL query's process."
    )
    sql_max_rows: int = Field(
        default=1_000_000,
        ge=1,
        description="Rows in one SQL reply. A longer result is cut, and the reply says so.",
    )
    sql_threads: int = Field(default=2, ge=1, le=256, description="Threads for one SQL query.")
    sql_worker_idle_time: Duration = Field(
        default=timedelta(minutes=5),
        description="How long an idle SQL worker is kept.",
    )
