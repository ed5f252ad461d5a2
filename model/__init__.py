"""What a series and a sample are."""
