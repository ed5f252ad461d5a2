"""Gives recording rules their history: `job` asks a server for one `window` after another."""
