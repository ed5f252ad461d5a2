"""Finds the files that one query may read, and checks the bytes that DuckDB reads from them."""
