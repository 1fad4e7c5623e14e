"""Normalisation of samples, batches and neighbouring channels."""
