"""One request's view of the store. Start with reader.py."""
