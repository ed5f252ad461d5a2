"""Faults of Prometheus 3.5 that promlake does not share. See docs/promql.md."""

from promlake.query.promql.nodes import Call, VectorSelector, unwrap, walk
from promlake.query.promql.parser import parse


def meets_a_known_fault(query, reply):
    """Whether Prometheus's `reply` cannot be trusted. The right answers are in test_corners.py."""
    # Over a range, `info` can fail although it succeeds at each step, as it does here: pods take turns.
    if reply.get("error", "").startswith("found duplicate series for info metric"):
        return True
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
