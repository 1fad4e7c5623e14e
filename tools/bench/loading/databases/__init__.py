"""Databases of small records: streaming them, also from a cold cache, and writing them."""
