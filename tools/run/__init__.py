"""`blobflow run`. What it does with --data is in `score`."""
