"""The operators that are not exported by tracing: ONNX has an operator for them, or their kernels cannot be traced."""

from blobflow.exporters.onnx.rules import (
    arithmetic,
    control,
    layers,
    proposals,
    recurrent,
    regions,
    resizing,
    segments,
    suppression,
    tensors,
)

__all__ = [
    "arithmetic",
    "control",
    "layers",
    "proposals",
    "recurrent",
    "regions",
    "resizing",
    "segments",
    "suppression",
    "tensors",
]
