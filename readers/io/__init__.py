"""Bytes, whatever their format: byte sources, mappings, decompression, cached indexes and checks for changes."""
