"""What `/api/v1/features` lists, under Prometheus's names. Clients take what is missing for false."""

from promlake.query.promql.functions import AGGREGATIONS, FILL_MODIFIERS, FUNCTIONS
from promlake.query.promql.lexer import OPERATORS
from promlake.rules.templates import functions as templates

from .settings import Settings

_API = """exclude_alerts label_values_match lifecycle query_stats query_warnings
    time_range_labels time_range_series"""
_PROMQL = """anchored at_modifier bool by duration_expr group_left group_right ignoring negative_offset
    offset on per_query_lookback_delta smoothed subqueries without"""


def features_of(settings: Settings) -> dict[str, dict[str, bool]]:
    def enabled(*names: str) -> dict[str, bool]:
        return dict.fromkeys(sorted(names), True)

    receivers = dict.fromkeys(("otlp_write_receiver", "remote_write_receiver"), settings.role == "writer")
    return {
        "api": enabled(*_API.split()) | receivers | {"admin": settings.enable_admin_api},
        "promql": enabled(*_PROMQL.split(), *FILL_MODIFIERS)
        | {"delayed_name_removal": settings.delayed_name_removal},
        "promql_functions": enabled(*FUNCTIONS),
        "promql_operators": enabled(*OPERATORS, *AGGREGATIONS),
        "rules": enabled("keep_firing_for", "query_offset"),
        "templating_functions": enabled(*templates.FUNCTIONS, *templates.DATA_FUNCTIONS),
        "tsdb": enabled("exemplar_storage", "native_histograms"),
    }
