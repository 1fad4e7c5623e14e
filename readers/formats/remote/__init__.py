"""Finds and opens the files that a URL stands for."""
