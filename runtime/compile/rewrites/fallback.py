"""Runs the plain operator in place of a tuned kernel, for the values on which the two would disagree.

Folding a scale into weights changes only the rounding while all numbers are finite. With an
infinity it can give NaN where the plain operator does not, or the reverse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.runtime.compile.rewrites.epilogues import EpilogueMatch, apply_epilogue
from blobflow.runtime.devices import Device
from blobflow.runtime.devices.storage import Storage, converted
from blobflow.runtime.ir.spec import altered
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import PLAIN, Declined, Kernel, KernelRequest, MemoryFormat, in_net_order


@functools.cache
def _markers(device: Device) -> tuple[Array, Array]:
    """Returns two sentinel arrays, which tag prepared weights as being for the tuned or for the plain path.

    A captured CUDA graph holds only one path. It is dropped when an array that it was captured with is no longer among
    its inputs, so a change of sentinel forces a new capture.
    """
    return device.xp.empty(1, np.uint8), device.xp.empty(1, np.uint8)


def prepared_or_plain(device: Device, prepare: Callable[..., tuple[Any, ...]], *weights: Array) -> tuple[Any, ...]:
    """Returns (tuned marker, plain marker, *arrays for the marked path).

    `weights` are the kernel's own, and then the epilogue's parameters.
    """
    tuned, plain = _markers(device)
    try:
        return tuned, None, *prepare(*weights)
    except Declined:
        return None, plain, *weights


class Fallback:
    """Wraps a tuned kernel, and runs the plain operator and its epilogue if preparing its weights raises Declined."""

    def __init__(self, op: Operator, request: KernelRequest, kernel: Kernel, match: EpilogueMatch) -> None:
        self._op: Any = op
        self._request, self._kernel, self._match = request, kernel, match

    def kernel(self) -> Kernel:
        """Returns a copy of the tuned kernel whose `run` is guarded, and takes the result of `prepared_or_plain`."""
        return altered(self._kernel, run=self._run)

    def _run(self, inputs: Sequence[Any], prepared: Any, residual: Array | None, outputs: Sequence[Array]) -> None:
        run = self._run_plain if prepared[0] is None else self._kernel.run
        run(inputs, prepared[2:], residual, outputs)

    def _run_plain(
        self, inputs: Sequence[Any], weights: Sequence[Array], residual: Array | None, outputs: Sequence[Array]
    ) -> None:
        kernel, others, held = self._kernel, iter(inputs), dict(zip(self._kernel.weights, weights, strict=False))
        arguments = []
        for i in range(len(self._request.inputs)):
            memory_format = kernel.takes if kernel.is_formatted(i) else PLAIN
            arguments.append(held[i] if i in held else self._as_in_net(next(others), memory_format))
        results = self._op.run(*arguments)
        first, *rest = results if type(results) is tuple else (results,)
        if self._match.calls:
            axis = self._op.channel_of(self._request.outputs[0])
            residual = None if residual is None else self._as_in_net(residual, kernel.takes)
            first = apply_epilogue(self._match, first, axis, weights[len(held) :], residual)
        for i, (output, result) in enumerate(zip(outputs, (first, *rest), strict=False)):
            if kernel.gives.is_narrow:
                result = converted(self._request.device, result, kernel.gives.storage)
            in_net_order(output, PLAIN if i in kernel.plain_outputs else kernel.gives)[...] = result

    def _as_in_net(self, array: Array, memory_format: MemoryFormat) -> Array:
        wide = converted(self._request.device, array, Storage.FLOAT32) if memory_format.is_narrow else array
        return in_net_order(wide, memory_format)
