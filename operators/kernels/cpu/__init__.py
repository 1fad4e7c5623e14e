"""The CPU's tuned kernels, which Numba compiles. Operators load a family's module on first use."""
