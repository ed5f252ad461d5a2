"""A bar chart, as SVG, of the figures that have a target against a peer."""

from collections.abc import Iterable
from xml.sax.saxutils import escape

from .report import format_value
from .results import SERVERS, ScenarioResult

_COLOURS = dict(zip(SERVERS, ("#0072b2", "#e69f00", "#999999"), strict=True))
_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _BAR_HEIGHT = 900, 430, 360, 13


def chart_of(results: Iterable[ScenarioResult]) -> str:
    """Each figure has its own scale, which starts at zero."""
    shapes = []
    for position, name in enumerate(SERVERS):
        x = _LABEL_WIDTH + 120 * position
        shapes += [_bar(x, 14, _BAR_HEIGHT, name), _text(x + _BAR_HEIGHT + 5, 25, name)]
    y = 44
    for result in results:
        for figure in result.figures.values():
            values = {name: value for name, value in result.values_of(figure).items() if name in SERVERS}
            if len(values) < 2 or not any(target.of for target in figure.targets):
                continue
            hint = "more is better" if figure.higher_is_better else "less is better"
            shapes.append(_text(_LABEL_WIDTH - 10, y + 16, figure.name.replace("`", ""), 'text-anchor="end"'))
            shapes.append(_text(_LABEL_WIDTH - 10, y + 31, hint, 'text-anchor="end" fill="#666"'))
            for name, value in values.items():
                width = _BAR_WIDTH * value / (max(values.values()) or 1)
                shapes.append(_bar(_LABEL_WIDTH, y, max(width, 1), name))
                shapes.append(_text(_LABEL_WIDTH + width + 6, y + 11, format_value(value, figure.unit)))
                y += _BAR_HEIGHT + 2
            y += 14
    size = f'width="{_WIDTH}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _bar(x: float, y: float, width: float, server: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT}" fill="{_COLOURS[server]}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(text)}</text>'
