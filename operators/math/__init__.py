"""Elementwise operators, reductions, ranking and matrix products."""
