"""The rules that translate Paddle's operators. Importing a module registers its rules."""

from blobflow.importers.paddle.translations import (  # noqa: F401
    arithmetic,
    boxes,
    detection,
    fills,
    functions,
    indexing,
    layers,
    norms,
    products,
    quantization,
    reductions,
    sequences,
    shapes,
    spatial,
)
