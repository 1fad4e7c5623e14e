"""`blobflow inspect`."""
