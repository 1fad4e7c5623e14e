"""Decoding, resizing, cropping and normalising images."""
