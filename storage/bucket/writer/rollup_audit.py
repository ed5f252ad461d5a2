"""Notices rollups that were removed from the bucket, which only query nodes might otherwise read."""

from promlake.storage.bucket.object_store import keys
from promlake.storage.catalog.catalog import Catalog

from .tier import Tier


class RollupAudit:
    """Once they have left the manifest, the builder writes them again."""

    def __init__(self, tier: Tier, catalog: Catalog) -> None:
        self._tier, self._catalog = tier, catalog
        self._days_left: list[int] = []

    def step(self) -> bool:
        """List one day, from the newest back. True if it had lost some, since others then may have."""
        self._days_left = self._days_left or sorted(self._catalog.days)
        if not self._days_left:
            return False
        rollups = self._tier.published(day := self._days_left.pop()).manifest.rollups
        files = [file for file in rollups.files() if file.name in rollups.replaceable_names]
        folders = {keys.rollups_folder(day, file.width_ms) for file in files}
        present = {key for folder in folders for key in self._tier.objects.bucket.keys(folder)}
        if missing := [file for file in files if keys.part_key(file) not in present]:
            self._catalog.relist_rollups(
                day, lambda now: now.without_files([f for f in missing if f.name in now.replaceable_names])
            )
        return bool(missing and self._days_left)
