"""`blobflow run`. Scoring a data set with `--data` is in the folder `score`."""
