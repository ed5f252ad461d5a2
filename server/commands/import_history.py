"""`promlake import`."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.units import format_time, now_ms
from promlake.server import runtime

from .output import TokenOption, note
from .query import flag_time_ms

if TYPE_CHECKING:
    from promlake.ingest.history.progress import Progress

_EVERY_SERIES = '{__name__=~".+"}'
_LOG_INTERVAL_SECONDS = 30


def command(
    source: Annotated[
        str,
        typer.Argument(help="Prometheus's data directory, or its URL, with name:password@ if it needs them."),
    ],
    start: Annotated[
        str | None, typer.Option("--start", metavar="TIME", help="The oldest time to copy. A URL needs it.")
    ] = None,
    end: Annotated[str | None, typer.Option("--end", metavar="TIME", help="The newest time to copy.")] = None,
    match: Annotated[
        str, typer.Option("--match", metavar="SELECTOR", help="The series to copy.")
    ] = _EVERY_SERIES,
    url: Annotated[
        str, typer.Option("--url", envvar="PROMLAKE_URL", metavar="URL", help="The promlake to copy into.")
    ] = "http://127.0.0.1:9201",
    token: TokenOption = None,
    external_label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Added to a directory's series that lack it. May be repeated."
        ),
    ] = None,
    source_token: Annotated[
        str | None,
        typer.Option(envvar="PROMLAKE_SOURCE_TOKEN", metavar="TOKEN", help="A bearer token for Prometheus."),
    ] = None,
    series_per_read: Annotated[
        int,
        typer.Option(
            min=1, help="The most series in one read of a URL. Lower it if Prometheus lacks memory."
        ),
    ] = 2000,
    samples_per_second: Annotated[
        int | None, typer.Option(min=1, help="The highest rate of copying.", show_default="500000 from a URL")
    ] = None,
) -> None:
    """Copy history into a running promlake, from a Prometheus data directory or a running Prometheus.

    A TIME is `now`, `now-7d`, RFC 3339 or Unix seconds. After an interruption, run the same command in the
    same folder to go on. Only gaps are filled, so copying a range twice is harmless.
    """
    runtime.prepare_process()
    from promlake.ingest.history.directory_importer import DirectoryImporter
    from promlake.ingest.history.endpoints import ImportSource, ImportTarget
    from promlake.ingest.history.importer import Importer
    from promlake.ingest.history.progress import Progress
    from promlake.ingest.history.span import EVER, TimeSpan
    from promlake.query.promql.parser import parse_selector

    runtime.settle_process()
    directory, labels, present_ms = _directory_named(source), _labels_of(external_label or []), now_ms()
    if directory is None:
        if start is None:
            raise BadInputError(
                "the source is not a directory here, and an import from a URL needs --start, such as now-14d"
            )
        if labels:
            raise BadInputError(
                "a running Prometheus adds its external labels itself: remove --external-label"
            )
        end = end or "now"
    span = TimeSpan(
        EVER.start_ms if start is None else flag_time_ms("--start", start, present_ms),
        EVER.end_ms if end is None else flag_time_ms("--end", end, present_ms),
    )
    selector = parse_selector(match)
    with closing(ImportTarget(url, token)) as promlake:
        if directory is None:
            with closing(ImportSource(source, source_token)) as prometheus:
                name = prometheus.name
                file = _progress_file(None, (name, promlake.name, match, start, end))
                progress = Progress.resumed_or_new(file, span)
                promlake.require_retention(progress.next_ms, present_ms)
                rate = samples_per_second or 500_000
                with _showing(progress, file) as show:
                    importer = Importer(prometheus, promlake, selector, file, series_per_read, rate)
                    importer.run(progress, lambda done: show("copying", done))
        else:
            name = str(directory)
            file = _progress_file(directory, (name, promlake.name, match, start, end, sorted(labels.items())))
            progress = Progress.resumed_or_new(file, span)
            with _showing(progress, file) as show:
                DirectoryImporter(
                    directory,
                    promlake,
                    () if match == _EVERY_SERIES else selector,
                    labels,
                    file,
                    samples_per_second,
                    show,
                    lambda damage: note("warning", damage),
                ).run(progress)
    _conclude(progress, name, match)


def _directory_named(source: str) -> Path | None:
    """A URL may lack its scheme, so anything else must exist or be spelled as a path."""
    if "://" not in source and Path(source).is_dir():
        return Path(source).resolve()
    if source.startswith(("/", ".", "~")):
        raise BadInputError(
            f"{source} is not a directory. Give the one that holds Prometheus's wal and blocks"
        )
    return None


def _labels_of(pairs: list[str]) -> dict[str, str]:
    labels = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value or name == "__name__" or name in labels or not pair.isprintable():
            raise BadInputError(f"--external-label takes NAME=VALUE, with each name once, not {pair!r}")
        labels[name] = value
    return labels


def _progress_file(directory: Path | None, identity: tuple[object, ...]) -> Path:
    """In the current folder, unless that would write to the source."""
    is_in_source = directory is not None and Path.cwd().is_relative_to(directory)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return (Path(tempfile.gettempdir()) if is_in_source else Path.cwd()) / f"promlake-import-{digest}.json"


@contextmanager
def _showing(progress: "Progress", file: Path) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that shows a stage and its fraction: as a bar, or in a log as a line now and then."""
    from rich import progress as bars
    from rich.console import Console

    if file.exists():
        note("info", f"resuming from {format_time(progress.next_ms)}, as {file.name} records")
    console, logged_at = Console(stderr=True), time.monotonic()
    columns = (bars.BarColumn(), bars.TaskProgressColumn(), "{task.description}", bars.TimeRemainingColumn())

    def show(stage: str, done: float) -> None:
        nonlocal logged_at
        description = f"{stage}, {progress.samples:,} samples stored"
        if done < bar.tasks[0].completed:  # The last stage's pace says nothing of this one's.
            bar.reset(task)
        bar.update(task, completed=done, description=description)
        if not console.is_terminal and time.monotonic() - logged_at >= _LOG_INTERVAL_SECONDS:
            note("info", f"{done:.0%}: {description}")
            logged_at = time.monotonic()

    with bars.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1)
        try:
            yield show
        except KeyboardInterrupt:
            raise PromlakeError("interrupted; run the same command again to go on") from None
        except PromlakeError as error:
            if file.exists():
                raise PromlakeError(f"{error}\nRun the same command again to go on.") from None
            raise


def _conclude(progress: "Progress", source: str, match: str) -> None:
    """Says what was stored, and fails if anything is missing that no setting asked to drop."""
    missing = progress.sent - progress.samples - progress.overlapping
    faults = []
    if progress.first_refusal is not None:
        faults.append(
            (f"{missing:,} samples were not stored: " if missing > 0 else "")
            + f"some were refused in {progress.refused_requests:,} requests. The first said: "
            + progress.first_refusal
        )
    if progress.damage:
        faults.append("this could not be read:" + "".join(f"\n  {damage}" for damage in progress.damage))
    if faults:
        raise PromlakeError(f"stored {progress.samples:,} samples, but " + "\nAlso, ".join(faults))
    if not progress.samples and not progress.overlapping:
        raise BadInputError(
            f"{source} has no samples of {match} in that range, or promlake's write_relabel_configs drop "
            "them all. Leave external labels out of --match"
        )
    print(
        f"Copied {progress.samples:,} samples from {format_time(progress.start_ms)} "
        f"to {format_time(progress.end_ms)}."
        + (f" All {progress.exemplars:,} exemplars are stored." if progress.exemplars else "")
        + (f" Left out {progress.overlapping:,} that promlake already had." if progress.overlapping else "")
        + (f" promlake's write_relabel_configs dropped {missing:,}." if missing > 0 else "")
    )
