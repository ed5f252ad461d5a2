"""How two replies of the query API may differ and still be the same answer."""

import math
import re
import sys
from dataclasses import replace

from promlake.query.promql.nodes import Aggregate, Call, unwrap
from promlake.query.promql.parser import parse
from promlake.query.promql.printer import to_text
from tests.differential.known import NEW_NOTES

# Sums in another order, and another maths library, differ in their last digits.
RELATIVE_TOLERANCE = 1e-9

# A position, and what follows the notes in which either side can leave out the metric's name.
_CHANCE_DETAILS = re.compile(
    r" \([0-9]+:[0-9]+\)$|(?:(?<=#histogram_quantile\))|(?<=is NaN)|(?<=skewed higher)|(?<=all fractions)).*"
    r'| for metric name ""'
)
_LABEL_SET = re.compile(r"\{.*\}")


def is_empty(reply):
    data = reply.get("data")
    return not (data["result"] if isinstance(data, dict) else data)


def difference(query, ours, theirs):
    """The first way in which they differ, or None."""
    for summarise in (_error, _notes):
        if summarise(ours) != summarise(theirs):
            return f"{summarise(ours)} instead of {summarise(theirs)}"
    ours, theirs = ours.get("data"), theirs.get("data")
    if not isinstance(theirs, dict):
        return None if ours == theirs else f"{ours} instead of {theirs}"
    if ours["resultType"] != theirs["resultType"]:
        return f"a {ours['resultType']} instead of a {theirs['resultType']}"
    if theirs["resultType"] in ("scalar", "string"):
        return _value_difference(ours["result"], theirs["result"])
    return _series_difference(ours["result"], theirs["result"]) or _order_difference(query, ours, theirs)


def faint_spreads(query):
    """For a `stddev` or `stdvar`, a query for where the values' own rounding exceeds the tolerance."""
    match root := unwrap(parse(query)):
        case Aggregate(op="stddev" | "stdvar"):
            spread, mean = (to_text(replace(root, op=op)) for op in ("stddev", "avg"))
            return f"({spread} > 0) < abs({mean}) * {sys.float_info.epsilon / RELATIVE_TOLERANCE}"
    return None


def _error(reply):
    """Where several series are at fault, either side may name any of them."""
    return reply.get("errorType"), _LABEL_SET.sub("{...}", reply.get("error", ""))


def _notes(reply):
    """The warnings and infos, without what Prometheus leaves to chance."""
    notes = set()
    for field in ("warnings", "infos"):
        messages = [m for m in reply.get(field, []) if not any(new.ours in m for new in NEW_NOTES)]
        # Of more than ten, either side may show any ten.
        for message in messages[10:] or messages:
            if "for binary operator" in message:
                notes.add("an operator's operands were incompatible")
            else:
                notes.add(f"{field}: {_CHANCE_DETAILS.sub('', message)}")
    return sorted(notes)


def _by_labels(result):
    return {tuple(sorted(series["metric"].items())): series for series in result}


def _series_difference(ours, theirs):
    our_series, their_series = _by_labels(ours), _by_labels(theirs)
    if our_series.keys() != their_series.keys() or len(ours) != len(theirs):
        extra, missing = our_series.keys() - their_series.keys(), their_series.keys() - our_series.keys()
        examples = f"extra {min(extra, default=None)}, missing {min(missing, default=None)}"
        return f"{len(ours)} series instead of {len(theirs)}: {examples}"
    for labels, series in their_series.items():
        if found := _value_difference(our_series[labels], series):
            return f"{dict(labels)}: {found}"
    return None


def _order_difference(query, ours, theirs):
    """Only where Prometheus promises an order."""
    match unwrap(parse(query)):
        case Call(name="sort" | "sort_desc") | Aggregate(op="topk" | "bottomk", grouping=(), without=False):
            field = "value"
        case Call(name="sort_by_label" | "sort_by_label_desc"):
            field = "metric"
        case _:
            field = None
    if theirs["resultType"] == "matrix":
        field = "metric"
    our_order, their_order = ([series.get(field) for series in side["result"]] for side in (ours, theirs))
    differs = our_order != their_order if field == "metric" else _value_difference(our_order, their_order)
    return "series in another order" if differs else None


def _value_difference(ours, theirs):
    """Compares any part of a result, in which numbers are strings."""
    if ours == theirs:
        return None
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        pairs = [(f"{key}: ", ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        is_point = isinstance(theirs[0], int | float) and len(theirs) == 2
        pairs = [(f"at {theirs[0]}: " * is_point, *pair) for pair in zip(ours, theirs, strict=True)]
    elif isinstance(ours, str) and isinstance(theirs, str) and _is_close(float(ours), float(theirs)):
        return None
    else:
        return f"{str(ours)[:300]} instead of {str(theirs)[:300]}"
    return next((place + found for place, *pair in pairs if (found := _value_difference(*pair))), None)


def _is_close(ours, theirs):
    """Equal numbers must also be spelled the same."""
    return ours != theirs and math.isclose(ours, theirs, rel_tol=RELATIVE_TOLERANCE)
