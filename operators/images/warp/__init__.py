"""The fused crop, resize, flip and normalise kernel, for the host and for a GPU."""
