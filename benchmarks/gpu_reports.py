"""SQL's GPU reports, as queries of a `GpuHistory`."""

import re
from pathlib import Path

from promlake.common.units import HOUR_MS
from promlake.query.sql.quoting import literal

from .gpu_history import UTILISATION

_COOKBOOK = Path(__file__).resolve().parents[1] / "docs" / "cookbook.md"


def gpu_hours(start_ms: int, end_ms: int) -> str:
    """Held, used and idle, by team and day. Any other teams are those of a fleet that is sent once a day."""
    return f"""SELECT team, date::VARCHAR,
            sum(held_seconds) / 3600, sum(used_seconds) / 3600, sum(idle_seconds) / 3600
        FROM gpu_usage(epoch_ms({start_ms}), epoch_ms({end_ms})) WHERE team LIKE 'team-%' GROUP BY ALL"""


def raw_gpu_hours(directory: Path, interval_ms: int) -> str:
    """The same for stock DuckDB. It is told the interval, ignores MIG and faults, and joins labels last."""
    samples, series = (literal(f"{directory}/{glob}.parquet") for glob in ("samples/*/*/*", "series/*/*"))
    hours = interval_ms / HOUR_MS
    return f"""SELECT labels['namespace'], date::VARCHAR,
            sum(held) * {hours}, sum(used) * {hours}, sum(idle) * {hours}
        FROM (SELECT date, series_id,
                count(value) AS held, sum(value) / 100 AS used, count_if(value = 0) AS idle
            FROM read_parquet({samples}) WHERE metric = '{UTILISATION}' GROUP BY ALL)
        JOIN (FROM read_parquet({series}) WHERE metric = '{UTILISATION}') USING (date, series_id)
        GROUP BY ALL"""


def cookbook(now_ms: int) -> list[str]:
    """The queries that a server can run. With no owners here, each pod is a job."""
    page = _COOKBOOK.read_text().replace("now()", f"epoch_ms({now_ms})")
    page = re.sub(r"job_report\('.*?', '.*?'", "job_report('team-0', 'train-0-worker-0'", page)
    queries = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    return [query for query in queries if "read_csv" not in query]
