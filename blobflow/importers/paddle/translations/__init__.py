"""The rules that translate Paddle's operators. Importing a module registers its rules."""

from blobflow.importers.paddle.translations import (  # noqa: F401
    arithmetic,
    boxes,
    control,
    detection,
    fills,
    functions,
    indexing,
    layers,
    norms,
    operands,
    paddle3,
    products,
    quantization,
    reading,
    reductions,
    sequences,
    shapes,
    spatial,
)
