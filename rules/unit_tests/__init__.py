"""Runs the rule tests that are written for promtool."""
