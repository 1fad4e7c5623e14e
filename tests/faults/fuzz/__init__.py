"""Fuzzes the parsers that blobflow wrote. `PYTHONPATH=tests python -m faults.fuzz --help` says how to run it."""
