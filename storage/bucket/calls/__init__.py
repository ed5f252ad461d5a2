"""The calls that a query node makes to a writer over HTTP, and the writer's answers."""
