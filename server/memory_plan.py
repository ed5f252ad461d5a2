"""Divides `memory_limit` among the parts of a server.

The caches, the head and the write queue get fixed shares. Active series and reads share the rest, and series
come first: a read can wait or be narrowed, while a refused sample is lost. So reads shrink as series grow,
and new series are refused only once reads are down to their least.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from promlake.common.units import MIB, format_bytes
from promlake.common.yaml_source import ConfigError

LEAST_LIMIT_BYTES = 512 * MIB

# What no setting sizes: Python and its libraries, the kernels, a flush and a merge, requests that are being
# received or decoded, and the idle SQL worker. Running SQL and regex processes count as reads.
_BASE_BYTES = 320 * MIB
# A row, in the head that takes writes and in the one that is being flushed.
_HEAD_SAMPLE_BYTES = 2 * 20
# Its entry in the table of active series (two around midnight), and its index.
_SERIES_BYTES = 180
# What tells a series' HA replicas apart.
_REPLICA_BYTES = 200
_LEAST_READ_SHARE = 1 / 16
# Reads shrink in steps, so that the guard is seldom reconfigured.
_READ_STEP_BYTES = 16 * MIB
LEAST_SQL_BYTES = 256 * MIB

# Each setting's share of the limit, unless the operator gives it. Its field's default is the most it gets.
SHARES = {
    "head_samples": Fraction(1, 28),
    "max_write_queue_size": Fraction(1, 64),
    "relabel_cache_size": Fraction(1, 10),
    "sample_cache_size": Fraction(1, 16),
    "index_cache_size": Fraction(1, 32),
    "result_cache_size": Fraction(1, 32),
    "read_memory": Fraction(1, 4),
}
# The last two are parts of `read_memory`.
SIZED_SETTINGS = (*SHARES, "max_query_memory", "sql_max_memory")


def derived_default_text(name: str, most: str) -> str:
    """How one of SIZED_SETTINGS is derived, for help and the manual. `most` is its field's default."""
    if name in SHARES:
        source = f"{SHARES[name]} of memory_limit"
    elif name == "max_query_memory":
        source = "1/2 of read_memory"
    else:
        source = f"max_query_memory, at least {format_bytes(LEAST_SQL_BYTES)}"
    return source if most == "0B" else f"{source}, at most {most}"


@dataclass(frozen=True)
class MemoryPlan:
    """`given` holds the sizes that the operator set, and `defaults` each field's default, or 0 for none."""

    limit_bytes: int
    given: Mapping[str, int]
    defaults: Mapping[str, int]
    role: Literal["writer", "query"]
    relabels: bool
    merges_replicas: bool

    def check(self) -> None:
        limit = format_bytes(self.limit_bytes)
        if self.limit_bytes < LEAST_LIMIT_BYTES:
            raise ConfigError(
                f"memory_limit, which is by default the container's, is {limit}, and the server needs at "
                f"least {format_bytes(LEAST_LIMIT_BYTES)}: give it more memory"
            )
        if (spare_bytes := self._left_for_reads(0) - self._least_read_bytes) < 0:
            parts = {**self._fixed_parts(0), "read_memory": self._least_read_bytes}
            listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
            raise ConfigError(
                f"the sizes add up to {format_bytes(-spare_bytes)} more than memory_limit, which is {limit}: "
                f"{listed}. Raise memory_limit, or lower or leave out {', '.join(self.given)}"
            )

    def sizes(self, active_series: int = 0) -> dict[str, int]:
        """A value for each of SIZED_SETTINGS."""
        left_bytes = self._left_for_reads(active_series) // _READ_STEP_BYTES * _READ_STEP_BYTES
        read_bytes = max(min(self._size_of("read_memory"), left_bytes), self._least_read_bytes)
        query_bytes = min(self.given.get("max_query_memory", read_bytes // 2), read_bytes)
        return {
            **{name: self._size_of(name) for name in SHARES},
            "read_memory": read_bytes,
            "max_query_memory": query_bytes,
            "sql_max_memory": min(max(query_bytes, LEAST_SQL_BYTES), self.defaults["sql_max_memory"]),
            **self.given,
        }

    @property
    def max_series(self) -> int:
        """The most active series that leave reads their least."""
        counts = range(1, self.limit_bytes // _SERIES_BYTES)
        return max(bisect_right(counts, -self._least_read_bytes, key=lambda n: -self._left_for_reads(n)), 1)

    def describe(self) -> str:
        sizes = ", ".join(
            f"{name} {f'{size:,}' if name == 'head_samples' else format_bytes(size)}"
            for name, size in self.sizes().items()
        )
        series = f"; up to {self.max_series:,} active series fit" if self.role == "writer" else ""
        return f"memory_limit is {format_bytes(self.limit_bytes)}: {sizes}{series}"

    def _size_of(self, name: str) -> int:
        share = int(self.limit_bytes * SHARES[name]) // MIB * MIB
        if name == "head_samples":
            share = round(share // _HEAD_SAMPLE_BYTES, -3)
        return self.given.get(name, min(share, self.defaults[name] or share))

    @property
    def _least_read_bytes(self) -> int:
        return self.given.get("read_memory", int(self.limit_bytes * _LEAST_READ_SHARE) // MIB * MIB)

    def _fixed_parts(self, active_series: int) -> dict[str, int]:
        """The bytes of all but reads."""
        names = ["sample_cache_size", "index_cache_size", "result_cache_size"]
        parts = {"the program itself": _BASE_BYTES}
        if self.role == "writer":
            names += ["max_write_queue_size", *["relabel_cache_size"] * self.relabels]
            least_rows = self._size_of("head_samples")
            head_rows = min(max(2 * active_series, least_rows), 4 * least_rows)
            parts["the head"] = head_rows * _HEAD_SAMPLE_BYTES
            if active_series:
                parts["series"] = active_series * (_SERIES_BYTES + _REPLICA_BYTES * self.merges_replicas)
        return parts | {name: self._size_of(name) for name in names}

    def _left_for_reads(self, active_series: int) -> int:
        return self.limit_bytes - sum(self._fixed_parts(active_series).values())
