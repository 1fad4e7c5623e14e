"""Operators that a reader's workers can run on each batch before the net gets it."""
