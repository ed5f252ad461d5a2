"""The stored form of metric metadata."""

from collections.abc import Mapping
from pathlib import Path

from promlake.common import durable
from promlake.model.batch import MetricMetadata
from promlake.storage import spares

_KIND, _VERSION = "metadata", 1


def read_metadata(path: Path) -> dict[str, MetricMetadata]:
    return _metadata_of(spares.read_either(path, _KIND, _VERSION))


def write_metadata(path: Path, metadata: Mapping[str, MetricMetadata]) -> None:
    spares.write_both(path, encode_metadata(metadata))


def decode_metadata(encoded: bytes, origin: object) -> dict[str, MetricMetadata]:
    return _metadata_of(durable.decode_document(encoded, origin, _KIND, _VERSION))


def _metadata_of(body: Mapping[str, list[str]]) -> dict[str, MetricMetadata]:
    return {name: MetricMetadata(*entry) for name, entry in body.items()}


def encode_metadata(metadata: Mapping[str, MetricMetadata]) -> bytes:
    return durable.encode_document(_KIND, _VERSION, {name: [*entry] for name, entry in metadata.items()})
