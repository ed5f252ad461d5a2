"""Talks to a server from Python and from the command line."""
