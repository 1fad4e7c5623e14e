"""Layers: convolution, pooling, normalisation, softmax, dropout and resizing."""
