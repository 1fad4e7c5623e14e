"""Operators on segments of rows, and on the rows of large tables."""
