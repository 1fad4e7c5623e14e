"""Generates one kernel for elementwise work around reductions of each row, such as any normalisation or a softmax.

Threads share a row, and pass over it once for each reduction and once to write it. Sizes, strides and numbers are
arguments, so only this module's templates enter the source, and a new shape rarely needs another.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from blobflow.operators.kernels.gpu.launching import Launcher, with_prelude
from blobflow.operators.kernels.gpu.subgraphs.layouts import (
    VIEWS,
    Layout,
    Views,
    inverse_of,
    layout_of,
    number_in,
    stride_of,
    view_of,
)
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.cuda_source import C_TYPES
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.ir.formula import ALL_PRIMITIVES, Untraceable
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.nodes import FILL, INPUT, REDUCTIONS, Node, ancestors
from blobflow.runtime.op.tuning import Kernel, KernelRecipe

_MAX_ARGUMENTS = 256  # a launch's arguments may take 4 KiB
_EXPRESSIONS = ALL_PRIMITIVES | {
    "multiply": "product({0}, {1})",
    "power": "{1} == 2 ? product({0}, {0}) : powf({0}, {1})",
}
# For each reduction: its identity, its step, and its result over the row's threads.
_REDUCTIONS = {
    "sum": ("0", "{0} + {1}", "down_block({0}, false)"),
    "max": ("-INFINITY", "larger({0}, {1})", "down_block({0}, true)"),
}
# The loop contains barriers, so threads past the last row run it too, on no elements.
# Without the launch bounds, a long body may take more registers than a block of the most threads can have.
_SOURCE = """
#define ALONG_ROW _Pragma("unroll 4") for (unsigned k = threadIdx.y; k < stop; k += blockDim.y)

KERNEL __launch_bounds__(1024, 1) rows({parameters}, int outer, int length, int inner) {{
  for (unsigned first = blockIdx.x * blockDim.x; first < outer * inner; first += gridDim.x * blockDim.x) {{
    const unsigned row = first + threadIdx.x, stop = row < outer * inner ? length : 0;
    {body}
  }}
}}
"""


def normalisation(gpu: Gpu, result: Node, inputs: int) -> KernelRecipe:
    """Raises Untraceable unless the result has as many elements as the rows that are reduced."""
    program = RowProgram(gpu, result, inputs)
    return partial(RowKernel, program, program.shape, program.integers, program.floats)


class RowKernel(Kernel):
    formatted_inputs = None
    widens = True

    def __init__(
        self, program: "RowProgram", shape: tuple[int, int, int], integers: Sequence[int], floats: Sequence[float]
    ) -> None:
        self.program, self._shape, self._numbers = program, shape, (*integers, *map(float, floats))

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self.program.launcher(tuple(x.dtype for x in inputs)).columns(self._shape, *inputs, *outputs, *self._numbers)


class RowProgram:
    """The generated code, which kernels for different shapes share. Its arguments may be symbolic sizes."""

    def __init__(self, gpu: Gpu, result: Node, inputs: int) -> None:
        self._gpu, self._launchers = gpu, dict[tuple[DType, ...], Launcher]()
        self.integers: list[int] = []
        self.floats: list[float] = []
        self._body: list[str] = []
        self._reduced: dict[Node, str] = {}
        views, reduction = _path_to_reduction(result)
        (self._rows, self._length), views = _matrix_of(reduction), views + _as_rows(reduction)
        if math.prod(result.shape) != self._rows * self._length:
            raise Untraceable
        layout = layout_of(result.shape, views)
        statements, name = self._pass(result, views)
        self._body.append(f"ALONG_ROW {{ {statements} y[{self._index(layout)}] = {name}; }}")
        if len(self.integers) + len(self.floats) + inputs > _MAX_ARGUMENTS:
            raise Untraceable
        # Neighbouring threads take neighbouring addresses: along one row, or else across several.
        self.shape = (self._rows, self._length, 1) if stride_of(layout[1]) == 1 else (1, self._length, self._rows)

    def source(self, storages: Sequence[Storage]) -> str:
        parameters = [f"const {storage.c_type}* __restrict__ x{i}" for i, storage in enumerate(storages)]
        parameters.append("float* __restrict__ y")
        parameters += [f"unsigned n{i}" for i in range(len(self.integers))]
        parameters += [f"float f{i}" for i in range(len(self.floats))]
        return with_prelude(_SOURCE.format(parameters=", ".join(parameters), body="\n    ".join(self._body)))

    def launcher(self, dtypes: tuple[DType, ...]) -> Launcher:
        """Returns the code compiled for inputs of these storage types."""
        if dtypes not in self._launchers:
            self._launchers[dtypes] = Launcher.generated(self._gpu, self.source(list(map(Storage, dtypes))), "rows")
        return self._launchers[dtypes]

    def _integer(self, number: int) -> str:
        self.integers.append(number)
        return f"n{len(self.integers) - 1}"

    def _index(self, layout: Layout) -> str:
        """Returns the index of element `k` of the row. The row's start is computed once, ahead of the pass."""
        terms, rest = [], "row"
        for position, (size, stride) in reversed(list(enumerate(layout[0]))):
            if position:
                terms.append(f"{rest} % {(count := self._integer(size))} * {self._integer(stride)}")
                rest = f"{rest} / {count}"
            else:
                terms.append(f"{rest} * {self._integer(stride)}")
        start = f"start{len(self._body)}"
        self._body.append(f"const unsigned {start} = {' + '.join(terms) or f'row * {self._integer(0)}'};")
        return f"{start} + k * {self._integer(stride_of(layout[1]))}"

    def _pass(self, result: Node, views: Views) -> tuple[str, str]:
        """Returns statements that compute element `k` of a node's row, and the variable that they leave it in."""
        statements: list[str] = []
        names: dict[tuple[Node, Layout], str] = {}

        def name_of(node: Node, views: Views) -> str:
            if node.dtype not in (np.float32, np.bool_):
                raise Untraceable
            if node.kind in VIEWS:
                return name_of(node.inputs[0], view_of(node) + views)
            if node.kind == FILL:
                self.floats.append(number_in(node))
                return f"f{len(self.floats) - 1}"
            if (key := (node, layout := layout_of(node.shape, views))) not in names:
                if node.kind == INPUT:
                    text = f"(float)x{node.attribute:d}[{self._index(layout)}]"
                elif node.kind in _REDUCTIONS:
                    text = self._reduction(node, layout)
                elif node.kind in _EXPRESSIONS:
                    text = _EXPRESSIONS[node.kind].format(*(name_of(source, views) for source in node.inputs))
                else:
                    raise Untraceable
                names[key] = f"v{len(statements)}"
                statements.append(f"const {C_TYPES[node.dtype.name]} {names[key]} = {text};")
            return names[key]

        name = name_of(result, views)
        return " ".join(statements), name

    def _reduction(self, node: Node, layout: Layout) -> str:
        """Returns the variable that holds a reduction, which each element must read at its own row."""
        matrix = self._rows, self._length
        if _matrix_of(node) != matrix or layout != layout_of((self._rows, 1), (("broadcast", matrix),)):
            raise Untraceable
        if node not in self._reduced:
            statements, term = self._pass(node.inputs[0], _as_rows(node))
            (identity, step, total), name = _REDUCTIONS[node.kind], f"r{len(self._reduced)}"
            self._body.append(f"float {name} = {identity};")
            self._body.append(f"ALONG_ROW {{ {statements} {name} = {step.format(name, term)}; }}")
            self._body.append(f"{name} = {total.format(name)};")
            self._reduced[node] = name
        return self._reduced[node]


def _matrix_of(reduction: Node) -> tuple[int, int]:
    """Returns the number of rows that a reduction takes, and their length."""
    rows = math.prod(reduction.shape)
    return rows, math.prod(reduction.inputs[0].shape) // rows


def _as_rows(reduction: Node) -> Views:
    """Returns the views that make a matrix of a reduction's input."""
    order = sorted(range(len(reduction.shape)), key=lambda axis: axis in reduction.attribute)
    return ("transpose", tuple(order)), ("reshape", _matrix_of(reduction))


def _path_to_reduction(node: Node) -> tuple[Views, Node]:
    """Returns the last reduction that the node needs, and the views that give the node the shape of its input."""
    reduction = next((source for source in reversed(ancestors([node])) if source.kind in REDUCTIONS), None)
    if reduction is None:
        raise Untraceable
    views: Views = ()
    while node.kind != "broadcast":
        if node is reduction:
            raise Untraceable
        views += inverse_of(node) if node.kind in VIEWS else ()
        node = next(source for source in node.inputs if reduction in ancestors([source]))
    if math.prod(node.shape) != math.prod(shape := reduction.inputs[0].shape):
        raise Untraceable
    return (*views, ("reshape", shape)), reduction
