from pathlib import Path
from typing import Annotated

import typer

from promlake.common.units import format_bytes

from .backup import PLACE_HELP, copying, open_archive
from .output import choose_directory, printable


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=PLACE_HELP)],
    data_dir: Annotated[
        Path | None,
        typer.Option(
            "--data-dir",
            "-d",
            metavar="DIR",
            help="A new or empty folder.  [default: $PROMLAKE_DATA_DIR or promlake-data]",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--backup", metavar="NAME", help="This one, instead of the newest.")
    ] = None,
) -> None:
    """Make a data directory from what `promlake backup` wrote, verifying every file."""
    from promlake.storage.backup.restore import restore

    directory, archive = choose_directory(data_dir), open_archive(source)
    with copying("restore") as progress:
        backup = restore(archive, directory, name, progress)
    size = f"{len(backup.files):,} files in {format_bytes(backup.size_bytes)}"
    print(printable(f"Restored backup {backup.name}, {size}, to {directory}."))
