"""The rules that translate ONNX's operators. Importing a module registers its rules."""

from blobflow.importers.onnx.translations import (  # noqa: F401
    arithmetic,
    control,
    fills,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    shapes,
    vision,
    windows,
)
