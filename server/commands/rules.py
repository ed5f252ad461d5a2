"""`promlake rules backfill` and `promlake rules test`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.units import format_time, now_ms

from .output import TokenOption, note, printable, printable_lines
from .query import flag_time_ms

if TYPE_CHECKING:
    from promlake.query.client.http_api import HttpApi
    from promlake.rules.backfill.job import Backfill, RuleBackfill

command = typer.Typer(help="Backfill or test rules.", no_args_is_help=True)


@command.command()
def backfill(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Rule files or manifests.")],
    start: Annotated[str, typer.Option("--start", metavar="TIME", help="The oldest time to record.")],
    end: Annotated[str, typer.Option("--end", metavar="TIME", help="The newest time to record.")] = "now",
    rule: Annotated[
        list[str] | None, typer.Option("--rule", metavar="NAME", help="Only this rule, and those it reads.")
    ] = None,
    url: Annotated[
        str, typer.Option("--url", "-u", envvar="PROMLAKE_URL", metavar="URL", help="The promlake to fill.")
    ] = "http://127.0.0.1:9201",
    token: TokenOption = None,
) -> None:
    """Give recording rules the results that a running promlake would have recorded in the past.

    A TIME is `now`, `now-7d`, RFC 3339 or Unix seconds. Only gaps are filled, so after an interruption run
    the same command again. It needs the scopes read and admin.
    """
    from promlake.query.client.http_api import HttpApi
    from promlake.rules.backfill.job import Backfill
    from promlake.rules.files import load_rules
    from promlake.rules.settings import RuleSettings

    present_ms = now_ms()
    start_ms, end_ms = flag_time_ms("--start", start, present_ms), flag_time_ms("--end", end, present_ms)
    with closing(HttpApi(url, token)) as api:
        flags = api.data("status/flags", {})
        if "rule-query-offset" not in flags:
            raise BadInputError("that server is not a promlake; check --url")
        settings = RuleSettings(
            rules=files, rule_interval=flags["rule-interval"], rule_query_offset=flags["rule-query-offset"]
        )
        job = Backfill(load_rules(settings, must_match=True), rule or (), start_ms, end_ms, present_ms)
        if not any(each.times_ms for each in job.rules):
            raise BadInputError("no past interval of these rules lies between --start and --end")
        try:
            _run_with_progress(job, api)
        except (KeyboardInterrupt, PromlakeError) as error:
            raise PromlakeError(
                f"{str(error) or 'interrupted'}\nRun the same command again to go on."
            ) from None
        finally:
            for each in job.rules:
                print(printable(_summary(each)))
    if failed := sum(bool(each.failed_intervals) for each in job.rules):
        raise PromlakeError(f"{failed} of {len(job.rules)} rules have gaps, for the reasons above")


def _run_with_progress(job: Backfill, api: HttpApi) -> None:
    from rich import progress as bars
    from rich.console import Console

    warned: set[RuleBackfill] = set()

    def report(each: RuleBackfill) -> None:
        bar.update(task, completed=sum(other.done for other in job.rules))
        if each.first_failure and each not in warned:
            warned.add(each)
            note("warning", f"{each.rule.spec.name} failed {each.first_failure}")

    with bars.Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Backfilling", total=sum(len(each.times_ms) for each in job.rules))
        job.run(api, report)


def _summary(each: RuleBackfill) -> str:
    name = each.rule.spec.name
    if not each.done:
        return f"{name}: not run."
    span = f"from {format_time(each.times_ms[0])} to {format_time(each.times_ms[each.done - 1])}"
    text = f"{name}: stored {each.samples:,} samples and {each.markers:,} stale markers {span}."
    if each.already_stored:
        text += f" Left out {each.already_stored:,} that promlake already had."
    if each.failed_intervals:
        text += f" {each.failed_intervals:,} intervals failed."
    elif not each.samples and not each.already_stored:
        text += " The expression gave nothing."
    return text


@command.command()
def test(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Test files, as promtool takes them.")
    ],
    run: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="REGEX", help="Only the tests whose name has a match."),
    ] = None,
) -> None:
    """Run unit tests of rules on promlake's own engine. It needs no server, and exits with 1 if any fails."""
    import re2

    from promlake.common.regex_process import compile_regex
    from promlake.rules.unit_tests.runner import run_file

    try:
        pattern = compile_regex("|".join(run or ()))
    except re2.error:
        raise BadInputError(f"--run: {'|'.join(run or ())!r} is not a regular expression") from None
    has_failed = False
    for path in files:
        count, failures = run_file(path, lambda name: pattern.search(name) is not None)
        verdict = "FAILED" if failures else f"SUCCESS, {count} test{'s' * (count != 1)}"
        print(printable_lines("\n\n".join([f"{path}: {verdict}", *failures])), flush=True)
        has_failed |= bool(failures)
    raise typer.Exit(int(has_failed))
