"""`promlake backup`, and what `promlake restore` shares with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promlake.common.errors import BadInputError, PromlakeError
from promlake.common.units import format_bytes

from .output import DataDirOption, choose_directory, printable

if TYPE_CHECKING:
    from promlake.storage.backup.archive import Archive, Progress

PLACE_HELP = "A folder, or a bucket such as s3://bucket/prefix, gs://… or az://…."


def command(
    destination: Annotated[str, typer.Argument(metavar="DEST", help=PLACE_HELP)],
    data_dir: DataDirOption = None,
    keep: Annotated[int, typer.Option("--keep", min=1, metavar="N", help="Keep this many backups.")] = 7,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also reread the files that DEST already has, and mend them.")
    ] = False,
) -> None:
    """Copy all that a data directory has acknowledged, with or without a server on it.

    Only new files are copied, and each is read back. An interrupted backup leaves the earlier ones whole.
    """
    from promlake.storage.backup.create import back_up

    directory, archive = choose_directory(data_dir), open_archive(destination)
    with copying("backup") as progress:
        backup, copied, kept = back_up(directory, archive, keep, verify=verify, progress=progress)
    copied_size = format_bytes(sum(file.size_bytes for file in copied))
    print(f"Backup {backup.name} has {len(backup.files):,} files in {format_bytes(backup.size_bytes)}.")
    print(f"{'Verified' if verify else 'Copied and verified'} {len(copied):,} of them, in {copied_size}.")
    print(printable(f"{archive.objects.url} holds {len(kept)} backup(s), from {kept[0]} on."))


def open_archive(place: str) -> Archive:
    from promlake.storage.backup.archive import Archive
    from promlake.storage.backup.folder import Folder

    if not place.strip():
        raise BadInputError("name a folder or a bucket")
    if ":/" not in place:
        return Archive(Folder(Path(place)))
    from pydantic import ValidationError

    from promlake.storage.bucket.object_store.bucket import Bucket
    from promlake.storage.bucket.settings import BucketSettings

    from .bucket_settings import bucket_settings

    try:
        return Archive(Bucket(BucketSettings(object_store=place, **bucket_settings(place))))
    except ValidationError as error:
        raise BadInputError(f"that is not a bucket: {error.errors()[0]['ctx']['error']}") from None


@contextmanager
def copying(what: str) -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    try:
        with bars.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(what.capitalize(), total=None)
            yield lambda size_bytes, total_bytes: bar.update(task, advance=size_bytes, total=total_bytes)
    except (OSError, KeyboardInterrupt) as error:
        raise PromlakeError(
            f"the {what} stopped: {str(error) or 'interrupted'}. Run the same command again to go on."
        ) from None
