"""Rules for arithmetic, elementwise functions, matrix products, reductions and Fourier transforms."""
