"""`extra_label` and `extra_filters[]`, with which a request narrows its own view, as in VictoriaMetrics."""

from promlake.common.errors import BadInputError
from promlake.query.guard.view import View
from promlake.server.http.exchange import Exchange
from promlake.server.http.parameters import Parameters, invalid
from promlake.server.http.team_routes import keeps_to_view

_NAMES = frozenset({"extra_label", "extra_filters[]", "extra_filters"})
_MOST_VALUES = 100
_MOST_CHARACTERS = 16_384


def narrow_view(exchange: Exchange, params: Parameters) -> Parameters:
    """Returns `params`. The URL wins over the body, so that a caller cannot widen what a proxy put there."""
    if _NAMES.isdisjoint(params.names):
        return params
    labels, filters = _extras(params)
    if not keeps_to_view(exchange.path):
        raise BadInputError(
            f"{exchange.path[:200]} cannot apply extra_label or extra_filters[]: leave them out"
        )
    url_labels, url_filters = _extras(Parameters(exchange.query))
    labels, filters = url_labels or labels, url_filters or filters
    if len(labels + filters) > _MOST_VALUES or sum(map(len, labels + filters)) > _MOST_CHARACTERS:
        raise BadInputError(
            f"extra_label and extra_filters[] may have {_MOST_VALUES} values and {_MOST_CHARACTERS:,} "
            "characters in all: put the rest in the query"
        )
    exchange.view = View(tuple(filters), tuple(map(_label, labels)), exchange.account.view)
    return params


def labels_to_add(exchange: Exchange) -> dict[str, str]:
    """On a write, `extra_label` sets a label."""
    if b"extra_" not in exchange.query:
        return {}
    labels, filters = _extras(Parameters(exchange.query))
    if filters:
        raise BadInputError("a write cannot apply extra_filters[]: give its client a selector instead")
    return dict(map(_label, labels))


def _extras(params: Parameters) -> tuple[list[str], list[str]]:
    return params.texts("extra_label"), params.texts("extra_filters[]") + params.texts("extra_filters")


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise invalid("extra_label", f"write it as name=value, not {text[:100]!r}")
    return name, value
