"""A delete in the uploads of a writer that is gone for good."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from promlake.common.errors import DataDirectoryError, RetryLaterError
from promlake.model.matchers import Selector
from promlake.storage.bucket.object_store.documents import WriterDocument
from promlake.storage.bucket.settings import BucketSettings


def delete_as(
    writer: WriterDocument,
    settings: BucketSettings,
    folder: Path,
    selectors: Sequence[Selector],
    span_ms: tuple[int, int],
) -> None:
    """Run as that writer for a moment, on an empty directory in `folder`."""
    from promlake.storage.store import Store

    identity = {"writer_id": writer.writer_id, "writer_group": writer.group, "advertise_url": writer.url}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tempfile.TemporaryDirectory(dir=folder) as directory,
            Store(
                Path(directory),
                lake=settings.model_copy(update=identity),
                background=False,
            ) as store,
        ):
            store.delete_series(selectors, *span_ms)
            store.clean_tombstones()
            assert store.bucket_link is not None
            store.bucket_link.publisher.purge_retired(everything=True)  # Nobody would do it later.
    except (DataDirectoryError, RetryLaterError) as error:
        raise RetryLaterError(
            f"The retired writer {writer.writer_id!r} still has these series, and this server could not "
            f"delete them in its name: {error}"
        ) from None
