"""The reader's side of SQL: what a statement's views hold, as Arrow. It imports no DuckDB."""
