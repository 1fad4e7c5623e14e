"""Folders of JPEGs: decoding, cropping and whole training recipes."""
