"""What a client with a selector, or with a limit on series of its own, may write."""
