"""Which files exist, which rows are deleted or expired, and what is damaged."""
