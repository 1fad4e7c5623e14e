"""Tuned kernels: faster forms of operators, which are tested against their plain ones."""
