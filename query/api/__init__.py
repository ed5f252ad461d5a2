"""One file for each kind of read. Each is a `Read` (guard/read.py), which a route gives to `Reads.serve`."""
