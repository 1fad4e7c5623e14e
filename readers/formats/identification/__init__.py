"""Tells which format a path holds, and whether a set of shards is complete."""
