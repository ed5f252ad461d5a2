"""Copies of the last hours of samples, from which a few series can be read alone."""
