"""Two ways to run a graph: the plain interpreter, and the program that is tested against it."""
