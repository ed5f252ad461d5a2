"""Results as Markdown tables."""

import re
from collections.abc import Iterable

from promlake.common.units import MIB

from .results import Figure, ScenarioResult, Target

_VERDICTS = {True: "met", False: "**missed**", None: "not judged"}


def format_value(value: float, unit: str) -> str:
    """Three significant digits or more. Times are given in seconds, and sizes in bytes."""
    if unit == "bytes":
        value, unit = value / MIB, "MiB"
    elif unit == "s" and abs(value) < 1:
        value, unit = value * 1000, "ms"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()


def table_of(result: ScenarioResult) -> str:
    servers = result.names
    lines = [f"| | {' | '.join(servers)} | Target |", "|---|" + "---:|" * len(servers) + "---|"]
    for figure in result.figures.values():
        if values := result.values_of(figure):
            cells = [format_value(values[name], figure.unit) if name in values else "-" for name in servers]
            targets = [
                f"{_describe(figure, t)}: {_VERDICTS[result.meets(figure, t)]}" for t in figure.targets
            ]
            lines.append(f"| {figure.name} | {' | '.join(cells)} | {'; '.join(targets)} |")
    runs: dict[str, list[str]] = {}
    for name in servers:
        run = result.servers[name]
        parameters = "".join(f"{key}={value:.0f}, " for key, value in run.parameters.items())
        runs.setdefault(f"{parameters}on {run.machine}, {run.date}", []).append(f"{name} {run.version}")
    remarks = [f"- {', '.join(names)}: {conditions}." for conditions, names in runs.items()]
    remarks += [f"- {name}: {note}." for name in servers for note in result.servers[name].notes]
    return "\n".join([*lines, "", *remarks])


def _describe(figure: Figure, target: Target) -> str:
    side = "at least" if figure.higher_is_better else "at most"
    if target.of is None:
        return f"{side} {format_value(target.limit, figure.unit)}" if target.limit else "none"
    return f"{side} {target.of}" if target.limit == 1 else f"{side} {target.limit:g} x {target.of}"


def with_tables(page: str, results: Iterable[ScenarioResult]) -> str:
    """`page`, with each scenario's table between `<!-- NAME -->` and `<!-- end -->`."""
    tables = {result.scenario: table_of(result) for result in results}

    def section(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{tables.get(found[1], 'Not measured.')}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", section, page, flags=re.DOTALL)
