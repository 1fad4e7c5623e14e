"""Operators that make tensors, or move their elements about."""
