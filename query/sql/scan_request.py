"""What DuckDB's side of a statement may ask of the reader's side, and the form of the rows that it gets.

A *block* is an Arrow batch with a row for each series. Its `size` column says how many rows the series has.
A large list holds a value for each of those rows, and any other column one value for all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

# Calls a method of a `ReaderSource` by name, in this process or in the server. Arguments and answers suit
# JSON, except for blocks.
Ask = Callable[..., Any]

BLOCK_SIZES = "size"
ALL_HOURS = tuple(range(24))
# They depend on a series' earlier samples.
STEP_COLUMNS = ("increase", "seconds")
# A number for the series, the sample's place in it, and what it has lost to resets. See `counters`.
POSITION_COLUMNS = ("promlake_series", "promlake_position", "promlake_lost")
# With these, a row stands for a run of a series' samples within an hour: their number, and their sum.
TOTAL_COLUMNS = ("promlake_count", "promlake_sum")


class Relation(StrEnum):
    SAMPLES = "samples"
    HISTOGRAMS = "histograms"
    EXEMPLARS = "exemplars"
    SERIES = "series"
    COUNTER_STEPS = "counter_steps"
    ROLLUPS = "rollups"
    PROMQL = "promql"
    GPU_USAGE = "gpu_usage"
    JOB_REPORT = "job_report"


# These are worked out whole, so DuckDB applies all of a query's filters.
COMPUTED = (Relation.PROMQL, Relation.GPU_USAGE, Relation.JOB_REPORT)


class Test(StrEnum):
    """Of a label's value, which is empty where the label is absent."""

    ONE_OF = "one of"
    NONE_OF = "none of"
    LIKE = "like"


@dataclass(frozen=True, slots=True)
class ScanRequest:
    """Spans include both ends.

    The relation is made of the samples of `span_ms`. Of its rows, the statement wants those in `wanted_ms`
    and in these `hours` of each day, whose labels pass all the `tests`.
    """

    relation: Relation
    span_ms: Sequence[int]
    wanted_ms: Sequence[int]
    hours: Sequence[int]
    tests: Sequence[tuple[str, Test, Sequence[str]]]
    columns: Sequence[str]
    # The label that each of some columns holds.
    labels: dict[str, str]
    # Of PromQL: the number that the source gave to the result.
    result: int = 0
    # Of a job's report: the team and the job.
    job: Sequence[str] = ()
