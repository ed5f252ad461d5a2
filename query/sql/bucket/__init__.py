"""SQL over files that are elsewhere: in a bucket, or on a writer's disk."""
