"""Where things are in a bucket. The public tables lie as they do in a data directory."""

from promlake.common.units import date_of
from promlake.storage.catalog.rollup_listing import RollupFile
from promlake.storage.layout import INDEX, PARQUET, ROLLUP_FOLDERS, SERIES
from promlake.storage.parquet.parts import Part

MARKER = "promlake.json"
WRITERS = "writers"


def part_key(part: Part) -> str:
    table, hour = part.location[:2]
    if isinstance(part, RollupFile):
        return f"{rollups_folder(hour // 24, part.width_ms)}/{part.name}"
    return f"{table}/date={date_of(hour // 24)}/hour={hour % 24:02d}/{part.name}"


def rollups_folder(day: int, width_ms: int) -> str:
    return f"{ROLLUP_FOLDERS[width_ms]}/date={date_of(day)}"


def series_key(day: int, name: str) -> str:
    return f"{SERIES}/date={date_of(day)}/{name}{PARQUET}"


def index_key(writer_id: str, day: int, name: str) -> str:
    return f"{WRITERS}/{writer_id}/index/{date_of(day)}/{name}{INDEX}"


def manifest_key(writer_id: str, name: str) -> str:
    return f"{WRITERS}/{writer_id}/manifests/{name}"


def writer_key(writer_id: str) -> str:
    return f"{WRITERS}/{writer_id}/writer.json"


def metadata_key(writer_id: str) -> str:
    return f"{WRITERS}/{writer_id}/metadata.json"


def retired_folder(writer_id: str) -> str:
    return f"{WRITERS}/{writer_id}/retired"


def retired_key(writer_id: str, key: str) -> str:
    """Where a replaced object waits for the queries that still read it."""
    return f"{retired_folder(writer_id)}/{key.rpartition('/')[2]}"


def slot_key(slot: int) -> str:
    return f"slots/{slot:02d}"
