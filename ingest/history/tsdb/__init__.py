"""Reading a Prometheus data directory. Its bytes are untrusted, and are never written to."""
