"""Reductions of segments as one upload and one kernel. The lengths and indices are checked on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.common.arrays import check_range
from blobflow.operators.kernels.gpu.launching import Launcher
from blobflow.operators.sparse.lengths import check_lengths
from blobflow.operators.sparse.segments import LengthsReduction, SparseLengthsReduction
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.op.tuning import Kernel, KernelRequest


class Segments(Kernel):
    def __init__(self, gpu: Gpu, op: LengthsReduction | SparseLengthsReduction, request: KernelRequest) -> None:
        self._gpu, self._launcher = gpu, Launcher(gpu, "segments", "reduce_segments")
        self._method = op.method == "mean", op.method == "max"

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        (x, *middle, lengths), (y,) = inputs, outputs
        weights, indices = (None, None, *middle)[-2:]
        if indices is None:
            check_lengths(lengths, len(x))
        else:
            check_lengths(lengths, len(indices), "indices")
            check_range(indices, 0, len(x), "index")
        plan = self._gpu.upload(np.concatenate([offsets_of(lengths), *middle[-1:]], dtype=np.int64))
        self._launcher.each(y.size, x, weights, plan, y, y.size, y.size // len(y), bool(middle), *self._method)
