"""From labels to series ids, for each day."""
