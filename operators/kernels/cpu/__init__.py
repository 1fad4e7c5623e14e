"""The CPU's kernels that are not generated from a formula, and how matrix products, windows and indexing use them.

Each module `implements` functions that operators' plain kernels call. See runtime/native/tracing.py.
"""

from blobflow.operators.kernels.cpu import convolution, indexing, pooling, products, recurrence, regions, scatter
from blobflow.runtime.native import composites

__all__ = ["composites", "convolution", "indexing", "pooling", "products", "recurrence", "regions", "scatter"]
