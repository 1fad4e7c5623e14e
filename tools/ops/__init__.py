"""`blobflow ops`."""
