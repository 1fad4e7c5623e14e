"""Paddle's saved programs. Only `finding` is imported before one is loaded."""
