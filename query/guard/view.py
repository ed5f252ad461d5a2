"""Which series a request may see."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from promlake.common.errors import BadInputError
from promlake.common.lazy import lazy
from promlake.model.matchers import Matcher, MatchOp, Selector, intersect
from promlake.query.promql.parser import parse_selector


@dataclass(frozen=True)
class View:
    """The series of `wider` that match any of the `filters`, if there are some, and have all the `labels`.

    It is known by its texts, so it can be part of a key before anything is parsed.
    """

    filters: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    wider: View | None = None
    # From the auth file, and not just a reader's own choice.
    is_imposed: bool = False

    @property
    def is_of_team(self) -> bool:
        return self.is_imposed or (self.wider is not None and self.wider.is_of_team)

    @lazy
    def key(self) -> Hashable:
        """For whatever outlives a request, and so must not hold its compiled patterns."""
        return self.filters, self.labels, self.wider and self.wider.key

    @lazy
    def selectors(self) -> tuple[Selector, ...]:
        """A union. Parsing is work, so this is only for a metered read."""
        try:
            filters = list(map(parse_selector, self.filters))
        except BadInputError as error:
            raise BadInputError(f'invalid parameter "extra_filters[]": {error}') from None
        labels = tuple(Matcher(name, MatchOp.EQUAL, value) for name, value in self.labels)
        return tuple(intersect(intersect(filters, [labels]), self.wider.selectors if self.wider else ()))
