"""/federate: federation.py reads the latest samples, and the others encode them."""
