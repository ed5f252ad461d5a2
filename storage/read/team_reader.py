"""A team's reader. Beside hiding other series, it tells nothing that depends on them."""

from collections.abc import Sequence

import numpy as np

from promlake.model.matchers import Selector
from promlake.storage.catalog.damage import names_a_file

from .reader import DaySeries, Reader
from .restricted_reader import RestrictedReader
from .selection import Selection

_ID_BITS = np.uint64(2**53 - 1)
# Nobody can tell whose rows were lost, so a team must hear of every loss in the range that it reads.
_DAMAGE = "Data may be incomplete. The file that held it is damaged: ask this server's operator."
_GAP = "Samples may be missing, since a writer is down or has lost some: ask this server's operator."


class TeamReader(RestrictedReader):
    """Estimates of more samples than `most_shared_estimate` come from counting some of the team's own."""

    def __init__(self, reader: Reader, within: Sequence[Selector], most_shared_estimate: int) -> None:
        super().__init__(reader, within)
        self._most_shared_estimate = most_shared_estimate

    @property
    def warnings(self) -> list[str]:
        return sorted({_DAMAGE if names_a_file(warning) else _GAP for warning in super().warnings})

    def will_show_costs(self) -> None:
        self._most_shared_estimate = -1

    def select(
        self, selectors: Sequence[Selector], start_ms: int, end_ms: int, limit: int | None = None
    ) -> Selection:
        selection = super().select(selectors, start_ms, end_ms, limit)
        selection.most_shared_estimate = self._most_shared_estimate
        return selection

    def select_in_day(self, selectors: Sequence[Selector], start_ms: int, end_ms: int) -> DaySeries:
        """Stored ids count everyone's series, so a team's come from the labels."""
        series = super().select_in_day(selectors, start_ms, end_ms)
        return series._replace(ids=(series.selection.plain_fingerprints()[:, 0] & _ID_BITS).astype(np.int64))
