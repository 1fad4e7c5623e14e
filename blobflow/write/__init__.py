"""`bf.Writer` and `bf.write_db`: new databases."""
