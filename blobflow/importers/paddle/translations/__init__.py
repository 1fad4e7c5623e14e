"""The rules that translate Paddle's operators. Importing a module registers its rules."""

from blobflow.importers.paddle.translations import arithmetic, layers, norms, quantization, sequences, shapes  # noqa: F401
