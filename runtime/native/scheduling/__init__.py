"""Turns traced nodes into jobs: fusion groups, and the loops that keep their values in cache."""
