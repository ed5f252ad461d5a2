"""Object storage, several writers, and one view over them all. None of it runs without `object_store`."""
