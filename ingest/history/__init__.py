"""Copying history into a running promlake, from a running Prometheus or from its data directory."""
