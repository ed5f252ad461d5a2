"""The write-ahead log and its records."""
