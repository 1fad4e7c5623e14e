"""Serialisation of blobs to and from a checkpoint's records, for Save, Load, workspaces and models."""
