"""The SQL behind the page of teams. No client's text enters it, so it needs no `sql` scope."""

from promlake.common.units import format_time

_WASTEFUL_JOBS = 25
_WORST_FIRST = "idle_hours DESC, held_hours - used_hours DESC, team, job"
# Rounded, since the last digits of a sum of fractions depend on the order in which threads finish.
_SUMS = """sum(held_seconds) / 3600 AS held_hours, round(sum(used_seconds), 3) / 3600 AS used_hours,
       sum(idle_seconds) / 3600 AS idle_hours,
       coalesce(sum(held_seconds) FILTER (is_placeholder), 0) / 3600 AS reserved_hours"""


def teams_and_wasteful_jobs(start_ms: int, end_ms: int) -> str:
    """A team's own row has no job, and that of the free GPUs no team."""
    return f"""SELECT team, job, {_SUMS}, sum(free_seconds) / 3600 AS free_hours
FROM {_usage(start_ms, end_ms)}
GROUP BY GROUPING SETS ((team), (team, job))
HAVING grouping(job) = 1 OR held_hours > reserved_hours
QUALIFY job IS NULL OR row_number() OVER (
    PARTITION BY job IS NULL ORDER BY {_WORST_FIRST}) <= {_WASTEFUL_JOBS}
ORDER BY {_WORST_FIRST}"""


def every_job(start_ms: int, end_ms: int) -> str:
    return f"""SELECT team, job, {_SUMS}, sum(kwh) AS kwh
FROM {_usage(start_ms, end_ms)}
WHERE job IS NOT NULL
GROUP BY ALL ORDER BY team, job"""


def _usage(start_ms: int, end_ms: int) -> str:
    return f"gpu_usage('{format_time(start_ms)}', '{format_time(end_ms)}')"
