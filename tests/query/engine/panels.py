"""Queries such as Grafana sends for long ranges."""

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.query.engine.engine import Grid

FUNCTIONS = [
    *("rate", "rate", "increase", "increase", "delta", "irate", "idelta"),
    *(
        f"{name}_over_time"
        for name in ("avg", "avg", "sum", "count", "min", "max", "last", "present", "absent")
    ),
]
_ABOVE = ("{}", "{}", "{}", "max by (job) ({})", "count({})", "{0} / {0}", "histogram_quantile(0.9, {})")


def random_panel(rng, metrics, first_ms, last_ms, tails_seconds=(15, 15, 30, 60)):
    """A query and its grid. Most are aligned to their step."""
    step_minutes = rng.choice((5, 10, 20, 30, 60, 60, 60, 90, 120, 360))
    step_ms, selector = step_minutes * MINUTE_MS, f'{{"{rng.choice(metrics)}"}}'
    start_ms = rng.randint(first_ms - HOUR_MS, first_ms + (last_ms - first_ms) // 3)
    end_ms = rng.randint(last_ms - (last_ms - first_ms) // 3, last_ms + HOUR_MS)
    grid = Grid.range(start_ms - start_ms % rng.choice([step_ms] * 7 + [5 * MINUTE_MS, 1]), end_ms, step_ms)
    minutes = rng.choice([step_minutes] * 5 + [5, 60, 1440])
    window = f"{60 * minutes + rng.choice((0, rng.choice(tails_seconds)))}s"
    modifier = rng.choice([""] * 8 + [" offset 1h", " offset 1d", " offset -25m", " offset 7s", " @ end()"])
    function, kind = rng.choice(FUNCTIONS), rng.random()
    if kind < 0.2:
        query = rng.choice(("{}", "{}", "timestamp({})")).format(selector + modifier)
    elif kind < 0.3:
        query, grid = f"{function}({selector}[{end_ms - start_ms}ms]{modifier})", Grid.instant(end_ms)
    elif kind < 0.4:
        inner = rng.choice((selector, f"{function}({selector}[{window}])"))
        query, grid = f"max_over_time({inner}[1d:{step_minutes}m]{modifier})", Grid.instant(end_ms)
    else:
        query = f"{function}({selector}[{window}]{modifier})"
    return rng.choice(_ABOVE[: None if "bucket" in selector else -1]).format(query), grid
