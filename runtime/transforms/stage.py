"""Work that a reader's workers do for the net: a fused kernel over each of some fields, and a routine."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.runtime.devices import CPU, Device, Gpu, move
from blobflow.runtime.ir.formula import Formula, Instruction
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.transforms.routine import Routine

_VECTOR = 64  # an inner loop this long hides its set-up


@dataclass(frozen=True)
class Operand:
    """A tensor that is the same for every record: the stage's input number `index`, seen with this shape."""

    index: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Chain:
    """Elementwise operators on one field, whose records have this dtype and these dims."""

    field: int
    dtype: DType
    dims: tuple[int, ...]
    steps: tuple[Instruction, ...]
    operands: tuple[Operand | Array, ...]
    outputs: tuple[int, ...]
    keeps_input: bool  # the net needs the field itself too


class BoundChain:
    """A chain's kernel, with its operands laid out and on the device."""

    def __init__(self, chain: Chain, inputs: Sequence[Value], device: Device) -> None:
        self.field, self.dtype, self.dims = chain.field, chain.dtype, chain.dims
        self.keeps_input = chain.keeps_input
        self.output_dtypes = [chain.steps[step].dtype for step in chain.outputs]
        operands = [
            move(inputs[operand.index], CPU).reshape(operand.shape) if isinstance(operand, Operand) else operand
            for operand in chain.operands
        ]
        operands = [operand.reshape((1,) * (len(self.dims) - operand.ndim) + operand.shape) for operand in operands]
        split = _split(self.dims, [operand.shape for operand in operands])
        self._columns = math.prod(self.dims[split:])
        matrices = [_as_matrix(operand, self.dims, split) for operand in operands]
        self._operands = [device.upload(matrix) for matrix in matrices]
        self._kernel = device.fuse(Formula(chain.steps, tuple(m.shape[1] > 1 for m in matrices), chain.outputs))

    def fits(self, fields: Sequence[Field]) -> bool:
        field = fields[self.field] if self.field < len(fields) else None
        return field is not None and field.dtype == self.dtype and field.dims == self.dims and not field.varies

    def apply(self, records: Any, outputs: Sequence[Array]) -> None:
        """Fills contiguous outputs of the records' shape, from a contiguous array or, on the host, a Scattered."""
        self._kernel(records, self._operands, [output.reshape(-1, self._columns) for output in outputs])


def _split(dims: tuple[int, ...], shapes: list[tuple[int, ...]]) -> int:
    """The axis at which a record is cut into rows and columns: long rows, with the operands kept small."""
    split = len(dims)
    while split and (math.prod(dims[split:]) < _VECTOR or all(shape[split - 1] == 1 for shape in shapes)):
        split -= 1
    return split


def _as_matrix(operand: Array, dims: tuple[int, ...], split: int) -> Array:
    first = next((axis for axis in range(split) if operand.shape[axis] > 1), split)
    columns = dims[split:] if math.prod(operand.shape[split:]) > 1 else operand.shape[split:]
    spread = np.broadcast_to(operand, (1,) * first + dims[first:split] + columns)
    return spread.reshape(-1, math.prod(columns)).copy()


class BoundStage:
    """A stage for particular inputs. A batch is staged for the very object that it was computed with."""

    def __init__(
        self, chains: Sequence[Chain], inputs: Sequence[Value], device: Device, routine: Routine | None = None
    ) -> None:
        self._inputs, self.routine = tuple(inputs), routine
        self.host_inputs = [move(value, CPU) for value in inputs] if routine else []
        self.chains = [BoundChain(chain, inputs, device) for chain in chains]
        self.record_bytes = sum(math.prod(c.dims) * dtype.itemsize for c in self.chains for dtype in c.output_dtypes)
        self.record_bytes += routine.record_bytes if routine else 0
        if isinstance(device, Gpu):
            device.synchronize()  # the operands are read on the copy stream

    def fits(self, fields: Sequence[Field]) -> bool:
        """An undeclared reader's batch may have other fields than those that the stage was made for."""
        return all(chain.fits(fields) for chain in self.chains) and (not self.routine or self.routine.fits(fields))

    def is_for(self, inputs: Sequence[Value]) -> bool:
        return all(map(operator.is_, inputs, self._inputs))
