"""Why the write path refuses a series, a histogram, an exemplar or a whole request."""

from collections.abc import Mapping

from promlake.common.errors import BadInputError
from promlake.common.units import format_bytes
from promlake.model.batch import Refusal
from promlake.model.labels import LabelRows
from promlake.model.refusals import name_and_metric

from .settings import IngestSettings

# Kernels report these codes; 0 means no problem.
MALFORMED = 1
OTHER_VERSION = 2
EXPANDS_TOO_FAR = 3
TOO_MANY_SAMPLES = 4
NO_METRIC_NAME = 5
EMPTY_LABEL_NAME = 6
DUPLICATE_LABEL = 7
INVALID_UTF8 = 8
TOO_MANY_LABELS = 9
LABEL_TOO_LONG = 10
BAD_REFERENCE = 11
BAD_SCHEMA = 12
BAD_SPANS = 13
NEGATIVE_COUNT = 14
COUNT_MISMATCH = 15
BAD_CUSTOM_BUCKETS = 16
BAD_EXEMPLAR_LABELS = 17
EXEMPLAR_TOO_LONG = 18
NAME_RELABELLED_AWAY = 19
COLLISION = 20
OUTSIDE_SELECTOR = 21
OVER_CLIENT_LIMIT = 22

# OpenMetrics' limit on an exemplar's names and values together, which Prometheus enforces too.
MAX_EXEMPLAR_CHARACTERS = 128

_REQUEST_PROBLEMS = {
    MALFORMED: "the body is not a valid remote-write message: it is cut off or damaged",
    OTHER_VERSION: "the body is of the other remote-write version than its Content-Type names. For 2.0 send "
    "application/x-protobuf;proto=io.prometheus.write.v2.Request, for 1.0 application/x-protobuf",
    EXPANDS_TOO_FAR: "the request's labels or buckets expand to more than max_write_decompressed_size "
    "({max_write_decompressed_size}). Send smaller batches or raise the setting",
    TOO_MANY_SAMPLES: "the request has more samples or series than max_write_samples ({max_write_samples}). "
    "Send smaller batches or raise the setting",
}
_POINT_PROBLEMS = {
    NO_METRIC_NAME: ("invalid_labels", "the series has no metric name; give it a __name__ label"),
    EMPTY_LABEL_NAME: ("invalid_labels", "a label has an empty name; name it or drop it"),
    DUPLICATE_LABEL: ("invalid_labels", "a label name is given twice; send each name once"),
    INVALID_UTF8: ("invalid_labels", "a label is not valid UTF-8; fix its encoding at the source"),
    BAD_REFERENCE: ("invalid_labels", "its references do not fit the request's symbols; fix the sender"),
    NAME_RELABELLED_AWAY: ("invalid_labels", "write_relabel_configs removed its metric name; keep __name__"),
    TOO_MANY_LABELS: (
        "too_many_labels",
        "more labels than max_labels_per_series ({max_labels_per_series}); drop some at the sender or raise "
        "the setting",
    ),
    LABEL_TOO_LONG: (
        "label_too_long",
        "a label is longer than max_label_size ({max_label_size}); shorten it at the sender or raise the "
        "setting",
    ),
    COLLISION: ("collision", "another value is stored for the same series and time, and that one stays"),
    OUTSIDE_SELECTOR: (
        "outside_selector",
        "this client may write only series that match {selector}; add those labels at the sender",
    ),
    OVER_CLIENT_LIMIT: (
        "max_active_series_of_client",
        "the series is new or returning, and this client has reached its max_active_series ({limit}); drop "
        "some series at the sender or raise that in auth_file",
    ),
    BAD_SCHEMA: ("invalid_histogram", "a histogram's schema must be from -4 to 52, or -53"),
    BAD_SPANS: ("invalid_histogram", "a histogram's spans must rise and cover exactly its buckets"),
    NEGATIVE_COUNT: ("invalid_histogram", "a histogram's counts must not be negative"),
    COUNT_MISMATCH: ("invalid_histogram", "a histogram's buckets must add up to its count"),
    BAD_CUSTOM_BUCKETS: (
        "invalid_histogram",
        "custom buckets need schema -53, rising bounds below +Inf for all buckets but the last, and no zero "
        "or negative buckets",
    ),
    BAD_EXEMPLAR_LABELS: ("invalid_exemplar", "an exemplar's labels must be UTF-8, each with its own name"),
    EXEMPLAR_TOO_LONG: (
        "invalid_exemplar",
        f"an exemplar's labels must be at most {MAX_EXEMPLAR_CHARACTERS} characters in all",
    ),
}
REASONS = sorted({reason for reason, _ in _POINT_PROBLEMS.values()})


def request_error(problem: int, settings: IngestSettings) -> BadInputError:
    return BadInputError(_REQUEST_PROBLEMS[problem].format_map(_limits(settings)))


def refusal(
    problem: int, points: int, example: LabelRows, settings: IngestSettings, details: Mapping[str, str] = {}
) -> Refusal:
    """`example` holds one label set that has the problem."""
    reason, explanation = _POINT_PROBLEMS[problem]
    name, metric = name_and_metric(example)
    return Refusal(reason, points, f"{explanation.format(**_limits(settings), **details)}: {name}", metric)


def _limits(settings: IngestSettings) -> Mapping[str, object]:
    sizes = ("max_write_decompressed_size", "max_label_size")
    return dict(settings) | {name: format_bytes(getattr(settings, name)) for name in sizes}
