"""Reads the headers of image files, and decodes their pixels on the host."""
