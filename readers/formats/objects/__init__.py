"""Records that are Python objects: a data set's samples, and a queue's entries."""
