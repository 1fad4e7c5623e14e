"""Deferred edits of images, such as colour changes and warps, and the kernels that compute them.

Operators record steps on a batch (batch.py), which become a table of jobs (jobs.py). The pixel rules (sampling.py,
colors.py) and their loops (loops.py) are written once, against the interface in code.py. host_code.py turns them into
vectorised machine code, and cuda_code.py into CUDA C.
"""
