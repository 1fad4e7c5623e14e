"""`blobflow bench formats`: the CPU time per record of every source and form of record."""
