"""Runs the heavy parts of large queries on a Ray cluster. Only `driver` imports Ray, in its own process."""
