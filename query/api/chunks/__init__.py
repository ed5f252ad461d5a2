"""Remote read's streamed reply: stream.py reads series in order, and the others encode them."""
