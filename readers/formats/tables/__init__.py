"""Tables, whose rows are decoded in groups: what all share. `sources/` has the file formats."""
