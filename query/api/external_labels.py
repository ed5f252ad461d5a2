"""Adds `external_labels` to series that leave for another Prometheus."""

import functools
from collections.abc import Mapping

import pyarrow as pa

from promlake.model.labels import LabelColumn, LabelTable
from promlake.model.matchers import Matcher, MatchOp, Selector


def with_external_labels(labels: LabelTable, external: Mapping[str, str]) -> LabelTable:
    """A series that has such a label keeps its own value."""

    def load(name: str) -> LabelColumn:
        column = labels.compact_column(name)
        filled = pa.concat_arrays([pa.array([external[name]], pa.string()), column.values[1:]])
        return LabelColumn.from_strings(filled).take(column.codes)

    return labels.overlaid(LabelTable(labels.size, filter(external.get, external), functools.cache(load)))


def stored_selectors(selector: Selector, external: Mapping[str, str]) -> list[Selector]:
    """Between them they select the series that match `selector` once these labels are added, each once."""
    selectors: list[list[Matcher]] = [[matcher for matcher in selector if not external.get(matcher.name)]]
    for name, value in external.items():
        if value and (own := [matcher for matcher in selector if matcher.name == name]):
            choices = [[*own, Matcher(name, MatchOp.NOT_EQUAL, "")]]
            if all(matcher.matches(value) for matcher in own):
                choices.append([Matcher(name, MatchOp.EQUAL, "")])
            selectors = [others + choice for others in selectors for choice in choices]
    return list(selectors)
