"""`promlake import`."""

import hashlib
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.units import format_time, now_ms

from .output import TokenOption, note
from .query import flag_time_ms


def command(
    source: Annotated[
        str, typer.Argument(help="The Prometheus server's URL, with name:password@ if it needs them.")
    ],
    start: Annotated[str, typer.Option("--start", metavar="TIME", help="The oldest time to copy.")],
    end: Annotated[str, typer.Option("--end", metavar="TIME", help="The newest time to copy.")] = "now",
    match: Annotated[
        str, typer.Option("--match", metavar="SELECTOR", help="The series to copy.")
    ] = '{__name__=~".+"}',
    url: Annotated[
        str, typer.Option("--url", envvar="PROMLAKE_URL", metavar="URL", help="The promlake to copy into.")
    ] = "http://127.0.0.1:9201",
    token: TokenOption = None,
    source_token: Annotated[
        str | None,
        typer.Option(envvar="PROMLAKE_SOURCE_TOKEN", metavar="TOKEN", help="A bearer token for Prometheus."),
    ] = None,
    series_per_read: Annotated[
        int,
        typer.Option(min=1, help="The most series in one read. Lower it if Prometheus is short of memory."),
    ] = 2000,
    samples_per_second: Annotated[int, typer.Option(min=1, help="The highest rate of copying.")] = 500_000,
) -> None:
    """Copy history from a running Prometheus into a running promlake, over remote read.

    A TIME is `now`, `now-7d`, RFC 3339 or Unix seconds. After an interruption, run the same command in the
    same folder to go on. Only gaps are filled, so copying a range twice is harmless.
    """
    from rich import progress as bars
    from rich.console import Console

    from promlake.ingest.history.endpoints import ImportSource, ImportTarget, TimeSpan
    from promlake.ingest.history.importer import Importer
    from promlake.query.promql.parser import parse_selector

    present_ms = now_ms()
    span = TimeSpan(flag_time_ms("--start", start, present_ms), flag_time_ms("--end", end, present_ms))
    selector = parse_selector(match)
    with (
        closing(ImportSource(source, source_token)) as prometheus,
        closing(ImportTarget(url, token)) as promlake,
    ):
        identity = repr((prometheus.name, promlake.name, match, start, end)).encode()
        progress_file = Path(f"promlake-import-{hashlib.sha256(identity).hexdigest()[:12]}.json").absolute()
        importer = Importer(
            prometheus, promlake, selector, progress_file, series_per_read, samples_per_second
        )
        progress = importer.begin(span, present_ms)
        if progress_file.exists():
            note("info", f"resuming from {format_time(progress.next_ms)}, as {progress_file.name} records")
        columns = (
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            "{task.description}",
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("", total=1)
            try:
                importer.run(
                    progress,
                    lambda done: bar.update(
                        task, completed=done, description=f"{progress.samples:,} samples"
                    ),
                )
            except KeyboardInterrupt:
                raise PromlakeError("interrupted; run the same command again to go on") from None
            except PromlakeError as error:
                resumable = "\nRun the same command again to go on." if progress_file.exists() else ""
                raise PromlakeError(f"{error}{resumable}") from None

    if progress.first_refusal is not None:
        raise PromlakeError(
            f"stored {progress.samples:,} samples, but some were refused in {progress.refused_requests:,} "
            f"requests. The first said: {progress.first_refusal}"
        )
    if not progress.samples and not progress.overlapping:
        raise BadInputError(
            f"{prometheus.name} has no samples of {match} in that range, or promlake's "
            "write_relabel_configs drop them all. Leave external labels out of --match"
        )
    print(
        f"Copied {progress.samples:,} samples from {format_time(progress.start_ms)} to "
        f"{format_time(progress.end_ms)}."
        + (f" Left out {progress.overlapping:,} that promlake already had." if progress.overlapping else "")
    )
