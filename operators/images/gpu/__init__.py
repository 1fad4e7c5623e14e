"""Decodes batches of images for a GPU, with its hardware JPEG decoder and the host's threads together."""
