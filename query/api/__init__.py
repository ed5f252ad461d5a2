"""Each kind of read. All of them enter through reads.py."""
