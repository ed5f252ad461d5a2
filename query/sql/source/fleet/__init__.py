"""`gpu_usage` and `job_report`. They are not SQL macros, since a month's GPU-hours are too many to group."""
