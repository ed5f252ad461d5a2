"""What reads keep for later ones. Files and index segments never change, so no entry can go stale."""

from collections import deque

from promlake.common.cache import Cache, CacheBudget
from promlake.storage.parquet.parts import Footer, Part, RowGroup
from promlake.storage.rollups.reading import RollupGroup

from .known_matches import KnownMatches
from .shared_dictionaries import SharedDictionary


class ReadCaches:
    """They share one budget. The small entries that save the most work are protected from large scans."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget = CacheBudget(budget_bytes)
        self.footers: Cache[Footer] = Cache(self.budget, protected=True)
        self.dictionaries: Cache[SharedDictionary] = Cache(self.budget, protected=True)
        self.matches: Cache[KnownMatches] = Cache(self.budget)
        self.row_groups: Cache[RowGroup] = Cache(self.budget)
        # The latest parts whose hot copies would have spared a read from decoding them.
        self.parts_to_copy: deque[Part] = deque(maxlen=256)
        self.rollup_groups: Cache[RollupGroup] = Cache(self.budget)
