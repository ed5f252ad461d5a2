"""What the server asks of the translator's process."""

from typing import NamedTuple


class Job(NamedTuple):
    is_json: bool
    is_gzip: bool
    promoted_attributes: list[str]
    max_samples: int
    max_decompressed_bytes: int
    max_memory_bytes: int
