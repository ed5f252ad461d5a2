"""Stores an HA pair of senders once, by the rule in model/ha_rule.py. Start at deduplicator.py."""
