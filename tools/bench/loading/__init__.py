"""Benchmarks of reading and writing data."""
