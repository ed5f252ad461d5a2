"""The routes that keep to a view. Every other one is closed to a client with a selector."""

import re

_FILTERED = """
    query query_range query_cost query_range_cost query_exemplars sql read
    series labels label/.*/values metadata rules alerts write otlp/v1/metrics
    status/tsdb status/limits status/running_queries status/expensive_queries status/refused_queries
    console/fleet console/job console/teams console/growth console/values console/node console/examples
"""
_WITHOUT_SERIES = r"""
    features format_query parse_query openapi\.yaml status/buildinfo status/runtimeinfo
    targets scrape_pools alertmanagers
"""
_UNDER_API = "|".join((_FILTERED + _WITHOUT_SERIES).split())
_PATHS = re.compile(rf"/api/v1/(?:{_UNDER_API})|/federate|/|/graph|/console/[^/]+", re.DOTALL)


def keeps_to_view(path: str) -> bool:
    return _PATHS.fullmatch(path) is not None
