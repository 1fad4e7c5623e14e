"""Sliding windows: convolution, pooling and their geometry."""
