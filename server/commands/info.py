from typing import TYPE_CHECKING, Annotated

import orjson
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from promlake.common.units import format_bytes

from .output import DataDirOption, choose_directory, printable

if TYPE_CHECKING:
    from promlake.storage.maintenance.info import DayInfo, DirectoryInfo

_HOURS_LISTED_UP_TO_DAYS = 2
_HEADINGS = ("Series", "Rows", "Sealed files", "Recent files", "Size", "Bytes a sample")


def command(
    data_dir: DataDirOption = None,
    hours: Annotated[
        bool, typer.Option("--hours", help="List every hour, however many days there are.")
    ] = False,
    metrics: Annotated[
        int, typer.Option("--metrics", min=0, metavar="N", help="List this many of the largest metrics.")
    ] = 10,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every partition and metric as JSON.")
    ] = False,
) -> None:
    """Show a data directory's partitions, sizes, retention and room on its disk. A server may be running."""
    from promlake.storage.maintenance.info import describe

    info = describe(choose_directory(data_dir), with_metrics=metrics > 0)
    if as_json:
        print(orjson.dumps(info, option=orjson.OPT_INDENT_2).decode())
        return
    columns = [Column(heading, justify="right") for heading in _HEADINGS]
    table = Table("Partition (UTC)", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for day in info.days:
        _add_day(table, day, hours or len(info.days) <= _HOURS_LISTED_UP_TO_DAYS)
    if info.days:
        Console(width=110).print(table)
    if info.metrics and metrics:
        Console(width=200).print(_metric_table(info, metrics))
    samples, size_bytes = sum(day.samples for day in info.days), sum(day.size_bytes for day in info.days)
    days = len(info.days)
    print(f"Format {info.format}. {samples:,} samples in {format_bytes(size_bytes)} over {days} day(s).")
    if samples:
        print(f"{_ratio(size_bytes, samples)} bytes a sample, series tables, index and rollups included.")
    if rollup_bytes := sum(rollups.size_bytes for day in info.days for rollups in day.rollups):
        print(f"Rollups take {format_bytes(rollup_bytes)} of that.")
    if expired := [day.date for day in info.days if day.expired_hours]:
        print(f"From {expired[0]} to {expired[-1]}, some or all series have only their hourly rollups.")
    print(f"The log holds {info.log_rows:,} more rows in {format_bytes(info.log_bytes)}.")
    if info.retention:
        print(printable(f"Retention: {info.retention}."))
    print(f"The disk has room for {format_bytes(info.room_bytes)} more.")
    if info.daily_bytes:
        fit = "" if info.days_that_fit is None else f", so the disk can hold {info.days_that_fit:,.1f} days"
        print(f"A day takes {format_bytes(info.daily_bytes)}{fit}.")
    if not info.room_bytes:
        print("It is full, so writes are refused. Grow it, or set a lower retention or retention_size.")
    elif info.full_in_days is not None:
        print(
            f"At this rate it will be full in {info.full_in_days:.1f} days, unless retention_size acts first."
        )
    if info.damaged_files:
        print(f"{info.damaged_files} file(s) were found damaged: run `promlake check`.")


def _metric_table(info: "DirectoryInfo", count: int) -> Table:
    """Each metric's share of the rows' bytes in a few recent hours is taken for its share of a day."""
    columns = [Column(heading, justify="right") for heading in ("Share", "Size a day", "Bytes a row")]
    table = Table(Column("Metric", overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    total_bytes = sum(each.size_bytes for each in info.metrics)
    for each in info.metrics[:count]:
        share = each.size_bytes / total_bytes
        daily = format_bytes(round(share * info.daily_bytes)) if info.daily_bytes else ""
        table.add_row(Text(printable(each.metric)), f"{share:.1%}", daily, _ratio(each.size_bytes, each.rows))
    return table


def _add_day(table: Table, day: "DayInfo", with_hours: bool) -> None:
    table.add_row(
        day.date,
        f"{day.series:,}",
        f"{sum(partition.rows for partition in day.partitions):,}",
        str(sum(partition.sealed_files for partition in day.partitions)),
        str(sum(partition.recent_files for partition in day.partitions)),
        format_bytes(day.size_bytes),
        _ratio(day.size_bytes, day.samples),
        style="bold" if with_hours else None,
    )
    for partition in day.partitions if with_hours else ():
        table.add_row(
            f"  {partition.hour:02d}:00 {partition.table}",
            "",
            f"{partition.rows:,}",
            str(partition.sealed_files),
            str(partition.recent_files),
            format_bytes(partition.size_bytes),
            _ratio(partition.size_bytes, partition.rows),
        )
    for rollups in day.rollups if with_hours else ():
        name, size = f"  {rollups.width} rollups", format_bytes(rollups.size_bytes)
        table.add_row(name, "", f"{rollups.rows:,}", str(rollups.files), "", size, "")


def _ratio(size_bytes: int, rows: int) -> str:
    return f"{size_bytes / rows:.2f}" if rows else ""
