"""Blobs to and from the records of a checkpoint. Save, Load and models all stand on it."""
