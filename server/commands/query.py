"""`promlake query`."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from promlake.common.errors import BadInputError
from promlake.common.units import SECOND_MS, now_ms, relative_time_ms
from promlake.query.client.result_table import is_annotation, result_table, summary_of
from promlake.server.http.parameters import parse_step_ms, parse_time_ms

from .output import (
    DataDirOption,
    FormatOption,
    OutputFormat,
    OutputOption,
    ResultWriter,
    TokenOption,
    UrlOption,
    checked_text,
    choose_source,
    fail_if_partial,
    note,
)

_DEFAULT_STEPS = 250


def command(
    query: Annotated[str, typer.Argument(help="A PromQL expression.")],
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="When to evaluate it.  [default: now]")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--start", metavar="TIME", help="Evaluate it over a range from here.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--end", metavar="TIME", help="The end of that range.  [default: now]")
    ] = None,
    step: Annotated[
        str | None,
        typer.Option("--step", metavar="DURATION", help="Such as 30s.  [default: a 250th of the range]"),
    ] = None,
    data_dir: DataDirOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
    wanted: FormatOption = None,
    path: OutputOption = None,
) -> None:
    """Run a PromQL query against a data directory or a server.

    A TIME is `now`, `now-1h`, RFC 3339 or Unix seconds. Exits with 2 for a mistake in the query or the
    flags, 3 if the answer is not whole, and 1 for any other failure.
    """
    output, source = ResultWriter(wanted, path), choose_source(data_dir, url)
    times_ms = _times_ms(time, start, end, step)
    if isinstance(source, Path):
        reply = _ask_directory(source, checked_text(query), times_ms)
    else:
        reply = _ask_server(source, token, checked_text(query), times_ms)
    summary = summary_of(reply)
    output.admit(summary)
    if output.format is OutputFormat.JSON:
        output.write([orjson.dumps(reply)])
    else:
        output.write_rows(result_table(reply["data"]).to_reader())
    for message in filter(is_annotation, reply.get("warnings", ())):
        note("warning", message)
    for message in reply.get("infos", ()):
        note("info", message)
    fail_if_partial(summary)


def _times_ms(time: str | None, start: str | None, end: str | None, step: str | None) -> dict[str, int]:
    """By the API's names: `time`, or else `start`, `end` and `step`."""
    present_ms = now_ms()
    if start is None:
        if end or step:
            raise BadInputError("--end and --step need --start")
        return {"time": flag_time_ms("--time", time, present_ms)}
    if time is not None:
        raise BadInputError("give either --time or --start, not both")
    start_ms, end_ms = flag_time_ms("--start", start, present_ms), flag_time_ms("--end", end, present_ms)
    if end_ms < start_ms:
        raise BadInputError("--end is before --start")
    step_ms = max((end_ms - start_ms) // _DEFAULT_STEPS // SECOND_MS, 1) * SECOND_MS
    try:
        step_ms = step_ms if step is None else parse_step_ms(step)
    except ValueError as error:
        raise BadInputError(f"--step: {error}") from None
    if step_ms <= 0:
        raise BadInputError("--step must be at least one millisecond")
    return {"start": start_ms, "end": end_ms, "step": step_ms}


def flag_time_ms(flag: str, text: str | None, present_ms: int) -> int:
    if text is None:
        return present_ms
    with suppress(ValueError):
        time_ms = relative_time_ms(text, present_ms)
        return parse_time_ms(text) if time_ms is None else time_ms
    raise BadInputError(
        f"{flag}: {text[:100]!r} is not a time like now-1h, 2026-01-31T12:00:00Z or 1769860800"
    )


def _ask_server(url: str, token: str | None, query: str, times_ms: dict[str, int]) -> dict[str, Any]:
    from promlake.query.client.http_api import HttpApi

    times = {name: f"{ms}ms" if name == "step" else str(ms / 1000) for name, ms in times_ms.items()}
    with closing(HttpApi(url, token)) as api:
        return api.promql({"query": query, **times})


def _ask_directory(directory: Path, query: str, times_ms: dict[str, int]) -> dict[str, Any]:
    """The reply that a server on this directory would give, without its limits."""
    from promlake.query.api.expressions import range_grid
    from promlake.query.engine.encoding import result_chunks
    from promlake.query.engine.engine import Engine, Grid
    from promlake.query.meter import Meter
    from promlake.query.promql.parser import parse
    from promlake.storage.directory_reader import read_directory

    from .bucket_settings import bucket_settings

    expression = parse(query)
    grid = Grid.instant(times_ms["time"]) if "time" in times_ms else range_grid(*times_ms.values())
    with read_directory(directory, **bucket_settings(directory)) as reader, closing(Engine()) as engine:
        result = engine.prepare(reader, expression, grid, Meter()).run()
        data = {"resultType": result.kind.value, "result": orjson.loads(b"".join(result_chunks(result)))}
        notes = {"warnings": [*result.warnings, *reader.warnings], "infos": list(result.infos)}
    return {"status": "success", "data": data} | {name: texts for name, texts in notes.items() if texts}
