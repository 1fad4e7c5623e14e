"""Compiles CPU kernels with Numba, and keeps their machine code on disk."""
