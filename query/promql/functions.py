"""The signatures of PromQL's functions and aggregations, experimental ones included."""

from dataclasses import dataclass
from enum import StrEnum


class ValueType(StrEnum):
    """Each value is the API's `resultType`."""

    SCALAR = "scalar"
    VECTOR = "vector"
    MATRIX = "matrix"
    STRING = "string"

    @property
    def description(self) -> str:
        """As messages name it."""
        return {"vector": "instant vector", "matrix": "range vector"}.get(self.value, self.value)


@dataclass(frozen=True, slots=True)
class Signature:
    """Unless `variadic` is 0, the last argument may be given up to that many times; -1 is without limit."""

    arg_types: tuple[ValueType, ...]
    returns: ValueType = ValueType.VECTOR
    variadic: int = 0


_SCALAR, _VECTOR, _MATRIX, _STRING = ValueType

_DATE_NAMES = "day_of_month day_of_week day_of_year days_in_month hour minute month year"
_NAMES_BY_SIGNATURE = {
    Signature((_VECTOR,)): """
        abs absent ceil exp floor ln log10 log2 sgn sqrt sort sort_desc timestamp
        acos acosh asin asinh atan atanh cos cosh deg rad sin sinh tan tanh
        histogram_avg histogram_count histogram_stddev histogram_stdvar histogram_sum
    """,
    Signature((_MATRIX,)): """
        changes delta deriv idelta increase irate rate resets
        absent_over_time avg_over_time count_over_time first_over_time last_over_time mad_over_time
        max_over_time min_over_time present_over_time stddev_over_time stdvar_over_time sum_over_time
        ts_of_first_over_time ts_of_last_over_time ts_of_max_over_time ts_of_min_over_time
    """,
    Signature((_VECTOR,), variadic=1): _DATE_NAMES,
    Signature((), _SCALAR): "pi time start end step range",
    Signature((_SCALAR, _SCALAR), _SCALAR): "max_of min_of",
    Signature((_VECTOR, _SCALAR, _SCALAR)): "clamp",
    Signature((_VECTOR, _SCALAR)): "clamp_max clamp_min",
    Signature((_MATRIX, _SCALAR, _SCALAR)): "double_exponential_smoothing",
    Signature((_SCALAR, _SCALAR, _VECTOR)): "histogram_fraction",
    Signature((_SCALAR, _VECTOR)): "histogram_quantile",
    Signature((_VECTOR, _STRING, _SCALAR, _SCALAR), variadic=9): "histogram_quantiles",
    Signature((_VECTOR, _VECTOR), variadic=1): "info",
    Signature((_VECTOR, _STRING, _STRING, _STRING), variadic=-1): "label_join",
    Signature((_VECTOR, _STRING, _STRING, _STRING, _STRING)): "label_replace",
    Signature((_MATRIX, _SCALAR)): "predict_linear",
    Signature((_SCALAR, _MATRIX)): "quantile_over_time",
    Signature((_VECTOR, _SCALAR), variadic=1): "round",
    Signature((_VECTOR,), _SCALAR): "scalar",
    Signature((_VECTOR, _STRING), variadic=-1): "sort_by_label sort_by_label_desc",
    Signature((_SCALAR,)): "vector",
}

FUNCTIONS = {name: signature for signature, names in _NAMES_BY_SIGNATURE.items() for name in names.split()}
# These describe the query's range, and are replaced by numbers once that is known.
QUERY_FUNCTIONS = frozenset({"start", "end", "step", "range"})
# These may read the time of the step.
CLOCK_FUNCTIONS = frozenset({"time", "timestamp", "predict_linear", *_DATE_NAMES.split()})
# The sides that each of these fills.
FILL_MODIFIERS = {"fill": {"left", "right"}, "fill_left": {"left"}, "fill_right": {"right"}}

# The type of each aggregation's parameter, if it takes one.
AGGREGATIONS: dict[str, ValueType | None] = {
    **dict.fromkeys(("avg", "count", "group", "max", "min", "stddev", "stdvar", "sum")),
    **dict.fromkeys(("bottomk", "limit_ratio", "limitk", "quantile", "topk"), _SCALAR),
    "count_values": _STRING,
}
