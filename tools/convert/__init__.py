"""`blobflow convert`."""
