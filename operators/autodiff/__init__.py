"""Reverse-mode differentiation of plain kernels, for operators that have no gradient operator of their own."""
