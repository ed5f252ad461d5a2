"""python -m benchmarks [SCENARIO...] [--size quick|full]"""

import importlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from promlake.common.units import GIB

from .bench import SIZES, Bench, Options
from .chart import chart_of
from .contenders import CONTENDERS, Promlake, baseline
from .peers import MissingPeerError
from .report import table_of, with_tables
from .results import BASELINE, ScenarioResult

CHECKOUT = Path(__file__).resolve().parents[1]
PUBLISHED = CHECKOUT / "benchmarks" / "results"
# Each is a module here with a function `run(bench)`.
SCENARIOS = (
    *("ingest", "storm", "crashes", "history", "churn", "disk", "disk-real", "queries", "node-dashboard"),
    *("small-rules", "long-range", "long-range-churn", "fleet-month", "midnight", "rollups", "sql-fleet"),
    *("sql", "otlp", "fleet-map", "first-start", "scaling"),
    *("full-fleet", "memory-limit", "bucket", "ray", "import"),
    "team-view",
)


def main(
    scenarios: Annotated[
        list[str] | None, typer.Argument(help=f"By default all: {', '.join(SCENARIOS)}.", show_default=False)
    ] = None,
    size: Annotated[str, typer.Option(help="quick, full, or tiny to see that it runs.")] = "quick",
    servers: Annotated[str, typer.Option(help="Those to run.")] = "prometheus,victoriametrics,promlake",
    baseline_python: Annotated[
        Path | None,
        typer.Option("--baseline", exists=True, help="Also run the promlake that this Python has installed."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=N", help="Change a parameter, such as nodes.")
    ] = None,
    memory_cap_gib: Annotated[float, typer.Option(help="A server that needs more is killed.")] = 8,
    results: Annotated[
        Path | None,
        typer.Option(help="For results and the servers' data.", show_default="build/benchmarks/SIZE"),
    ] = None,
    keep_history: Annotated[
        bool, typer.Option("--keep-history", help="Keep the long ranges' data, or use what was kept.")
    ] = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="Run nothing: put this size's results into docs/benchmarks.md.")
    ] = False,
) -> None:
    """Measure promlake, Prometheus and VictoriaMetrics in turn, on the same requests."""
    kinds = {kind.name.lower(): kind for kind in CONTENDERS}
    chosen = servers.lower().split(",")
    for given, known in [(scenarios or [], SCENARIOS), ([size], SIZES), (chosen, tuple(kinds))]:
        if unknown := [name for name in given if name not in known]:
            raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}")
    options = Options(
        size,
        results or CHECKOUT / "build" / "benchmarks" / size,
        [kind for name, kind in kinds.items() if name in chosen]
        + ([baseline(baseline_python)] if baseline_python else []),
        dict(map(_parse_override, overrides or [])),
        int(memory_cap_gib * GIB),
        keep_history,
    )
    if publish:
        _publish(options.results, scenarios or list(SCENARIOS))
        return
    _prepare_servers(options)
    failed = False
    for scenario in scenarios or SCENARIOS:
        bench = Bench(scenario, options)
        importlib.import_module(f".{scenario.replace('-', '_')}", __package__).run(bench)
        failed |= bench.failed
        print(f"\n{table_of(ScenarioResult.load(options.results, scenario))}\n", flush=True)
        _write_report(options.results)
    print(f"The tables and the chart are in {options.results}")
    raise typer.Exit(failed)


def _parse_override(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.isdecimal():
        raise typer.BadParameter(f"--set takes a name and a whole number, like nodes=500, not {text!r}")
    return name, int(number)


def _prepare_servers(options: Options) -> None:
    """Find the peers before any time is spent, and compile promlake's kernels outside the measurements."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            for kind in options.servers:
                kind(Path(folder)).version()
        except MissingPeerError as error:
            raise typer.BadParameter(f"{error}; or leave it out with --servers") from None
        for kind in (kind for kind in options.servers if issubclass(kind, Promlake)):
            print(f"Starting {kind.name} once, to compile its kernels", flush=True)
            with kind(Path(folder, kind.name)):
                pass


def results_in(folder: Path) -> list[ScenarioResult]:
    return [result for scenario in SCENARIOS if (result := ScenarioResult.load(folder, scenario)).servers]


def _write_report(folder: Path) -> None:
    results = results_in(folder)
    (folder / "results.md").write_text("".join(f"## {r.scenario}\n\n{table_of(r)}\n\n" for r in results))
    (folder / "results.svg").write_text(chart_of(results))


def _publish(folder: Path, scenarios: list[str]) -> None:
    PUBLISHED.mkdir(exist_ok=True)
    for result in results_in(folder):
        if result.scenario in scenarios:
            result.servers.pop(BASELINE, None)
            result.save(PUBLISHED)
    page, results = CHECKOUT / "docs" / "benchmarks.md", results_in(PUBLISHED)
    page.write_text(with_tables(page.read_text(), results))
    page.with_suffix(".svg").write_text(chart_of(results))
    print(f"{page} now shows: {', '.join(result.scenario for result in results)}")


if __name__ == "__main__":
    typer.run(main)
