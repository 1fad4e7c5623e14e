"""Analysis passes over a `Graph`. `resolve.py` is the entry point, and runs var-type, infer-shape and placement."""
