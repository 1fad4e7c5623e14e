"""Tuned kernels for NVIDIA GPUs: cuDNN for convolutions, cuBLAS for GEMMs, and the CUDA C in sources/."""
