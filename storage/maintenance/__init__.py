"""Work on stored files: merges, retention, deletes, checks and snapshots."""
