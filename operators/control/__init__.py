"""Branches, loops, counters and printing."""
