"""Compiles a fusion group, the elementwise operators on one field, into one kernel for the host or a GPU."""

import math
from collections.abc import Sequence

import numpy as np

from blobflow.runtime.devices import CPU, Device, Gpu, move
from blobflow.runtime.ir.formula import Formula
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.transforms.reading import FusionGroup, Operand

_VECTOR = 64  # an inner loop over this many elements amortises its set-up


class FusedKernel:
    """A fusion group's kernel, with its operands uploaded. The kernel sees each record as a matrix."""

    def __init__(self, group: FusionGroup, inputs: Sequence[Value], device: Device) -> None:
        self.field, self.dtype, self.dims = group.field, group.dtype, group.dims
        self.keeps_input = group.keeps_input
        self.output_dtypes = [group.steps[step].dtype for step in group.outputs]
        operands = [
            move(inputs[operand.position], CPU).reshape(operand.shape) if isinstance(operand, Operand) else operand
            for operand in group.operands
        ]
        operands = [operand.reshape((1,) * (len(self.dims) - operand.ndim) + operand.shape) for operand in operands]
        split = _split(self.dims, [operand.shape for operand in operands])
        self._columns = math.prod(self.dims[split:])
        matrices = [_as_matrix(operand, self.dims, split) for operand in operands]
        self._operands = [device.upload(matrix) for matrix in matrices]
        self._formula = Formula(group.steps, tuple(m.shape[1] > 1 for m in matrices), group.outputs)
        self._on_gpu = device.fuse(self._formula) if isinstance(device, Gpu) else None

    def fits(self, fields: Sequence[Field]) -> bool:
        field = fields[self.field] if self.field < len(fields) else None
        return field is not None and field.dtype == self.dtype and field.dims == self.dims and not field.varies

    def apply(self, records: Array, outputs: Sequence[Array], is_scattered: bool = False) -> None:
        """Fills the contiguous `outputs`. On the host, with `is_scattered`, `records` has each one's address."""
        matrices = [output.reshape(-1, self._columns) for output in outputs]
        if self._on_gpu:
            return self._on_gpu(records, self._operands, matrices)
        from blobflow.readers.transforms import fused_kernels  # it loads LLVM

        fused_kernels.apply(self._formula, records, is_scattered, self._operands, matrices)


def _split(dims: tuple[int, ...], shapes: list[tuple[int, ...]]) -> int:
    """The first axis of a record that belongs to the matrix's columns. It makes rows long and keeps operands small."""
    split = len(dims)
    while split and (math.prod(dims[split:]) < _VECTOR or all(shape[split - 1] == 1 for shape in shapes)):
        split -= 1
    return split


def _as_matrix(operand: Array, dims: tuple[int, ...], split: int) -> Array:
    first = next((axis for axis in range(split) if operand.shape[axis] > 1), split)
    columns = dims[split:] if math.prod(operand.shape[split:]) > 1 else operand.shape[split:]
    broadcast = np.broadcast_to(operand, (1,) * first + dims[first:split] + columns)
    return broadcast.reshape(-1, math.prod(columns)).copy()
