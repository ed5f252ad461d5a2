"""What a query node does: it finds the writers, and reads them and the bucket as one store."""
