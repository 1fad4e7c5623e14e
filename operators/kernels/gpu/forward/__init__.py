"""Tuned kernels of single operators, with the epilogues that convolutions and linear layers take."""
