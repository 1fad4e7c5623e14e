"""The CUDA sources of the tuned kernels. `launching.py` compiles each of them after common.cu."""
