"""Tuned kernels for NVIDIA GPUs. Each `<family>_kernels` module has `choose(op, request)`, and is imported on use."""
