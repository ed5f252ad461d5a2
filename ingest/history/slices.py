"""Splitting a selector into groups of few series, so that no read can exhaust the source's memory."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from promlake.model.labels import METRIC_NAME
from promlake.model.matchers import Matcher, MatchOp, Selector

from .endpoints import ImportSource
from .span import TimeSpan

# By instance first, so that one node's series arrive together and get neighbouring ids.
_FIRST_LABEL = "instance"
_MAX_VALUES_IN_A_MATCHER = 512


class SeriesGroup(NamedTuple):
    """Once it is copied, so is every instance before `resume_from`, which is `fraction` of them."""

    selector: Selector
    series: int
    resume_from: str
    fraction: float


def series_groups(
    source: ImportSource, selector: Selector, span: TimeSpan, max_series: int, resume_from: str
) -> Iterator[SeriesGroup]:
    """Groups of at most `max_series` that hold each selected series once, in the order of their instances."""

    def split(parent: Selector, name: str, values: list[str]) -> Iterator[tuple[Selector, int, int]]:
        """Each group, its size, and the position in `values` of the first that is not finished with it."""
        position, width = 0, 8
        while position < len(values):
            taken = values[position : position + width]
            # Always a pattern: remote read ignores an equality that names one of the external labels.
            group = (*parent, Matcher(name, MatchOp.REGEX, "|".join(map(re.escape, taken))))
            count = source.count_series(group, span, max_series + 1)
            if count > max_series and len(taken) > 1:
                width = len(taken) // 2
                continue
            if count > max_series and (finer := finer_label(group, len(selector))) is not None:
                for part, size, _ in split(group, finer, values_of(finer, group)):
                    yield part, size, position
            elif count:
                yield group, count, position + len(taken)
            position += len(taken)
            if count <= max_series // 2:
                width = min(2 * width, _MAX_VALUES_IN_A_MATCHER)

    def finer_label(group: Selector, given: int) -> str | None:
        used = {matcher.name for matcher in group[given:]}
        names = source.label_names(group, span) if METRIC_NAME in used else [METRIC_NAME]
        return next((name for name in names if name not in used), None)

    def values_of(name: str, group: Selector) -> list[str]:
        """The empty value stands for the series without the label."""
        return sorted({"", *source.label_values(name, group, span)})

    instances = values_of(_FIRST_LABEL, selector)
    left = [instance for instance in instances if instance >= resume_from]
    for group, size, position in split(selector, _FIRST_LABEL, left):
        fraction = 1 - (len(left) - position) / len(instances)
        yield SeriesGroup(group, size, left[min(position, len(left) - 1)], fraction)
