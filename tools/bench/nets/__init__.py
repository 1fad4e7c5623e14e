"""Benchmarks of running nets."""
