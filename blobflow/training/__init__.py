"""Gradients, optimizers, and the model that a training net holds."""
