from typing import Annotated

import typer

from .output import DataDirOption, choose_directory, printable


def command(
    data_dir: DataDirOption = None,
    repair: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="Rebuild what can be rebuilt, and set the rest aside. The server must be stopped.",
        ),
    ] = False,
) -> None:
    """Verify the checksum of every file in a data directory. Exits with 1 if a problem remains.

    Without --repair it changes nothing, and may run beside a server. It never deletes a damaged file.
    """
    from promlake.storage.maintenance.check import check

    report = check(choose_directory(data_dir), repair=repair)
    for problem in report.repaired:
        print(printable(f"Dealt with: {problem}"))
    for finding in report.quarantined:
        print(printable(f"In quarantine/: {finding.file} {finding.reason}. {finding.effect()}"))
    if any(finding.loses_data for finding in report.quarantined):
        print("Queries over those times carry a warning until you remove their notes from quarantine/.")
    for problem in report.problems:
        print(printable(f"Problem: {problem}"))
    print(f"Checked {report.files_checked:,} files: {len(report.problems) or 'no'} problem(s).")
    if report.problems:
        if not repair:
            print("Stop the server and run `promlake check --repair`, or restore a backup.")
        raise typer.Exit(1)
