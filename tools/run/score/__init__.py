"""`blobflow run MODEL --data PATH`: a row of results for each record of a data set."""
