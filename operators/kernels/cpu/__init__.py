"""Tuned CPU kernels, compiled by Numba. Shapes are run-time parameters, so a new shape compiles nothing.

The operator families build on four modules, from the top down:

- `gemm_kernels`: a cache-blocked GEMM with packed weights and a fused epilogue.
- `tile_kernels`: the GEMM's register-tiled microkernel.
- `job_kernels`: parallel loops, and their thread pool.
- `vector_kernels`: SIMD vectors and raw memory access for Numba.

Images are channels-last. A "line" is an image row and a "cell" is a pixel, since "row" and "column" refer to a GEMM's
matrices. A "tap" is one position in a filter. Compiled code works on byte addresses: a factor of 4 is the size of a
float, and 8 that of an address.
"""
