"""Padding, resizing and resampling of feature maps."""
