"""Operators that create tensors, or reshape, slice, join and copy them."""
