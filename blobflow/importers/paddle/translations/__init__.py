"""The rules that translate Paddle's operators. Importing a module registers its rules."""

from blobflow.importers.paddle.translations import (  # noqa: F401
    boxes,
    control,
    detection,
    paddle3,
    quantization,
    reading,
    sequences,
)
from blobflow.importers.paddle.translations.math import arithmetic, fourier, functions, products, reductions  # noqa: F401
from blobflow.importers.paddle.translations.nn import layers, norms, spatial  # noqa: F401
from blobflow.importers.paddle.translations.tensor import fills, indexing, shapes  # noqa: F401
