"""Rules for arithmetic, elementwise functions, matrix products and reductions."""
