"""What reads keep for later ones. Files never change, so no entry can go stale."""

from promlake.common.cache import Cache, CacheBudget
from promlake.model.rows import Piece
from promlake.storage.parquet.parts import Footer, RowGroup


class ReadCaches:
    """They share one budget. The small entries that save the most work are protected from large scans."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget = CacheBudget(budget_bytes)
        self.footers: Cache[Footer] = Cache(self.budget, protected=True)
        self.row_groups: Cache[RowGroup] = Cache(self.budget)
        # The rows of a few series, gathered from all the sealed files of a day.
        self.series_days: Cache[Piece] = Cache(self.budget, protected=True)
