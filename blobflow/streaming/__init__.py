"""`bf.stream`: the net for a source, and the loop that gives its batches to the user."""
