"""`blobflow check`."""
