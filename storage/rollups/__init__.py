"""Rollups: summaries of the sealed samples, by the hour and by five minutes."""
