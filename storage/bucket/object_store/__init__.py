"""The bucket itself: what lies where, what its documents say, and cached reads of its objects."""
