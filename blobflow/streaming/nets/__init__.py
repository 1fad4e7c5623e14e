"""Writes the net that a stream runs, from its source and its keywords."""
