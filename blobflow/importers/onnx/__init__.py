"""Imports ONNX models. This is the only package that needs the `onnx` extra to load a model."""
