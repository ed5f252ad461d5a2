"""Where promlake, which follows Prometheus 3.14, may differ from the 3.5.3 that it is compared with.

The right answers are in tests/conformance and test_corners.py.
"""

import re
from typing import NamedTuple

from promlake.query.promql.nodes import Call, VectorSelector, unwrap, walk
from promlake.query.promql.parser import parse

_NATIVE_HISTOGRAM = r"\b(?:rpc_seconds|size_bytes|queue_seconds|migrating)\b|\{gpu="


class Change(NamedTuple):
    """A line of Prometheus's changelog, and patterns that the query and each side's complaints must match."""

    line: str
    query: str = ""
    ours: str = ""
    theirs: str = ""


# These are left out of the comparison, so that the rest of such a reply still counts.
NEW_NOTES = (
    Change("PromQL: Emit a warning when `sort`", ours="sort is ineffective for range queries"),
    Change(
        "PromQL: Add warn-level annotations for counter reset conflicts", ours="conflicting counter resets"
    ),
    Change("PromQL: Reconcile mismatched NHCB bounds", ours="mismatched custom buckets were reconciled"),
)
CHANGES = (
    Change("PromQL: Reconcile mismatched NHCB bounds", ours="mismatched custom buckets were reconciled"),
    Change("PromQL: Reconcile mismatched NHCB bounds", r"\bresets\(.*size_bytes"),
    Change("PromQL: Fail when `NaN` is passed as parameter", ours="(Parameter|Ratio) value is NaN"),
    Change("PromQL: Fix collision in label_join and label_replace", r"label_", "^$", "same labelset"),
    Change("PromQL: Fix collision in unary negation", r"\(-", "^$", "same labelset"),
    Change("PromQL: Check more consistently for many-to-one matching", ours="multiple matches for labels"),
    Change("PromQL: Set native histogram to gauge type", r"-", ours="is not a counter"),
    Change("PromQL: Set native histogram to gauge type", r"-", theirs="is not a gauge"),
    Change("PromQL: Fix `mad_over_time` returning 0 instead of `NaN`", r"mad_over_time"),
    Change("PromQL: Fix `histogram_fraction` for classic histograms and NHCB", r"histogram_fraction"),
    Change(
        "PromQL: Fix extrapolation for native counter histograms",
        rf"\b(rate|increase)\(.*({_NATIVE_HISTOGRAM})",
    ),
    Change("PromQL: Fix PromQL `info()` function returning empty results", r"\binfo\(.*\{version"),
    Change("PromQL: Fix `info()` function on churning series", theirs="found duplicate series for info"),
)


def change_behind(query, ours, theirs):
    """The change that explains why these replies differ, if any."""
    texts = [query, *map(_complaints, (ours, theirs))]
    return next((each for each in CHANGES if all(map(re.search, each[1:], texts))), None)


def _complaints(reply):
    if "error" in reply:
        return reply["error"]
    notes = [*reply.get("warnings", ()), *reply.get("infos", ())]
    return " ".join(note for note in notes if "histogram" in note or "buckets" in note)


def meets_a_known_fault(query, reply):
    """Whether 3.5.3 ignores a modifier there, or drops buckets that it needs. No changelog line says so."""
    if not query or reply.get("errorType") == "bad_data":
        return False
    root = parse(query)
    return any(_is_faulty(node, root) for node in walk(root) if isinstance(node, Call) and node.args)


def _is_faulty(call, root):
    first = next((node for node in walk(call.args[0]) if isinstance(node, VectorSelector)), None)
    if first is None:
        return False
    if call.name == "timestamp":
        return first is unwrap(call.args[0]) and first.at is not None and first.offset_ms != 0
    if call.name == "info":
        return first.at is not None or first.offset_ms != 0
    is_first_of_all = first is next(node for node in walk(root) if isinstance(node, VectorSelector))
    needs_no_buckets = call.name in ("histogram_count", "histogram_sum", "histogram_avg")
    return needs_no_buckets and call is not root and is_first_of_all
