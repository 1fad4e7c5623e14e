"""Optimizers. They return new tensors, and a net updates a parameter by giving the output the input's name."""
