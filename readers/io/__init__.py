"""Bytes in files: the Store interface, mapped and compressed files, cached indexes, and checks for changes."""
