"""Marks a query node's data directory, which would otherwise pass for a store with no samples."""

from pathlib import Path

from promlake.common import durable
from promlake.common.errors import DataDirectoryError
from promlake.storage.layout import Layout

_KIND, _VERSION = "query node", 1


def mark_query_directory(directory: Path) -> None:
    durable.write_document(_mark_of(Layout(directory)), _KIND, _VERSION, {})


def refuse_query_directory(directory: Path) -> None:
    """Unless it has also been a writer's, before or since."""
    layout = Layout(directory)
    if _mark_of(layout).exists() and not (
        layout.attachment.exists() or layout.stored_days() or durable.list_names(layout.log)
    ):
        raise DataDirectoryError(
            f"{directory} belongs to a query node, which stores no samples. Ask that server with --url, "
            "read its bucket with `promlake sql --object-store URL`, or give --data-dir a writer's directory."
        )


def _mark_of(layout: Layout) -> Path:
    return layout.state / "query_node.json"
