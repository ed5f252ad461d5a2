"""Which metrics take the disk, judged by a few of the latest hours."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import cramjam
import numpy as np
from numpy.typing import NDArray

from promlake.common import work
from promlake.common.arrays import numpy_of
from promlake.common.errors import DamagedFileError
from promlake.model.tables import Table
from promlake.storage.catalog.catalog_reader import CatalogReader
from promlake.storage.parquet.columns import value_cells
from promlake.storage.parquet.footers import chunk_span
from promlake.storage.parquet.parts import Footer, Part, PartFile, read_columns

_OF_LATEST_HOURS, _HOURS_READ = 24, 3


@dataclass(frozen=True)
class MetricSize:
    metric: str
    rows: int
    size_bytes: int


def metric_sizes(catalog: CatalogReader) -> list[MetricSize]:
    """The largest first. They add up to the sizes of the files that were read."""
    rows: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for part in _sampled_parts(catalog):
        with suppress(FileNotFoundError, DamagedFileError):  # A server has replaced it, or will report it.
            shares = list(_shares_of(part, catalog.path_of(part)))
            scale = part.size_bytes / sum(share.size_bytes for share in shares)
            for share in shares:
                rows[share.metric] += share.rows
                sizes[share.metric] += round(share.size_bytes * scale)
    return [MetricSize(metric, rows[metric], size_bytes) for metric, size_bytes in sizes.most_common()]


def _sampled_parts(catalog: CatalogReader) -> list[Part]:
    """Of those on this disk. Sealed hours are preferred, since recent files are less compact."""
    manifests = map(catalog.manifest, sorted(catalog.days)[-2:])
    parts = [
        part for manifest in manifests for part in manifest.all_parts() if catalog.path_of(part).exists()
    ]
    hours = {part.location.hour for part in parts if part.location.is_sealed}
    latest = sorted(hours or {part.location.hour for part in parts}, reverse=True)[:_OF_LATEST_HOURS]
    chosen = latest[:: max(len(latest) // _HOURS_READ, 1)][:_HOURS_READ]
    return [part for part in parts if part.location.hour in chosen]


def _shares_of(part: Part, path: PartFile) -> Iterator[MetricSize]:
    """Only a row group with several metrics is read."""
    footer = Footer.read(part, path)
    for group, rows in enumerate(footer.row_counts):
        work.checkpoint()
        metadata = footer.metadata.row_group(group)
        size_bytes = (
            chunk_span(metadata.column(metadata.num_columns - 1))[1] - chunk_span(metadata.column(0))[0]
        )
        if (metric := footer.first_keys[group][0]) == footer.last_keys[group][0]:
            yield MetricSize(metric, rows, size_bytes)
        else:
            shares = list(_weigh(part, path, footer, group))
            scale = size_bytes / sum(share.size_bytes for share in shares)
            yield from (replace(share, size_bytes=round(share.size_bytes * scale)) for share in shares)


def _weigh(part: Part, path: PartFile, footer: Footer, group: int) -> Iterator[MetricSize]:
    """Samples weigh what they would compress to alone, and other rows are all alike."""
    has_samples = part.location.table == Table.SAMPLES
    columns = read_columns(part, path, footer, group, ["metric", "ts", *["value"] * has_samples])
    codes, names = numpy_of(columns["metric"].indices, np.int32), columns["metric"].dictionary.to_pylist()
    steps_ms = np.diff(numpy_of(columns["ts"], np.int64), prepend=0)
    cells = value_cells(columns["value"]) if has_samples else None
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]):
        weight = end - start
        if cells is not None:
            weight = _packed_bytes(steps_ms[start:end]) + _packed_bytes(cells[start:end])
        yield MetricSize(names[codes[start]], end - start, weight)


def _packed_bytes(cells: NDArray[np.int64]) -> int:
    """As they are, or with their bytes in separate streams, as a file would choose."""
    plain = cells.view(np.uint8)
    return min(
        len(cramjam.zstd.compress(form, level=1)) for form in (plain, plain.reshape(-1, 8).T.flatten())
    )
