"""Writing, reading and checking the Parquet files of samples."""
