"""`blobflow bench`: blobflow beside its peers, on data made from a seed, with the results checked."""
