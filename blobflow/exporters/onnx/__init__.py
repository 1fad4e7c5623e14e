"""Writes models as ONNX. Importing any module here imports onnx, which the `onnx` extra installs."""
