"""Kernels for several operators at once, which are chosen by what the operators compute."""
