"""A delete in the uploads of a writer that is gone for good."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from promlake.common.errors import DataDirectoryError, RetryLaterError
from promlake.model.matchers import Selector
from promlake.storage.bucket.object_store.documents import WriterDocument
from promlake.storage.bucket.settings import BucketSettings
from promlake.storage.bucket.writer.link import BucketLink
from promlake.storage.layout import Layout
from promlake.storage.metrics import StorageMetrics
from promlake.storage.settings import StoreSettings


def delete_as(
    writer: WriterDocument,
    settings: BucketSettings,
    folder: Path,
    selectors: Sequence[Selector],
    span_ms: tuple[int, int],
) -> None:
    """Run as that writer for a moment, on an empty directory in `folder`."""
    identity = {"writer_id": writer.writer_id, "writer_group": writer.group, "advertise_url": writer.url}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as directory, ExitStack() as stack:
            layout = Layout(Path(directory).absolute())
            stack.callback(os.close, layout.claim())
            link = BucketLink(layout, settings.model_copy(update=identity), None)
            store = stack.enter_context(closing(link.open(StoreSettings(), StorageMetrics(None))))
            stack.callback(link.close)
            store.deleter.delete(selectors, *span_ms)
            link.publish_everything()  # The delete then holds, however far the rest gets.
            store.deleter.apply()
            link.publish_everything()
            link.publisher.purge_retired(everything=True)  # Nobody would do it later.
    except (DataDirectoryError, RetryLaterError, OSError) as error:
        raise RetryLaterError(
            f"The retired writer {writer.writer_id!r} still has these series, and this server could not "
            f"delete them in its name: {error}"
        ) from None
