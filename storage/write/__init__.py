"""A write's way to the log, the head and Parquet. Start with writer.py."""
