"""Tuned kernels of single operators and their gradients, with the epilogues of convolutions and linear layers."""
