"""Tuned kernels of losses and gradients."""
