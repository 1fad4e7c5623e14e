"""FC, MatMul and BatchMatMul through nvmath's cuBLAS bindings, which a CUDA graph can capture, unlike CuPy's."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.base import elements
from blobflow.operators.kernels.gpu.launching import Launcher
from blobflow.operators.kernels.gpu.per_operator.weights import EpiloguePass, folded_bias, repacked
from blobflow.operators.math.linear import FC, BatchMatMul, FCGradient, MatMul
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Epilogue, Kernel, KernelRequest, MemoryFormat, Precision, storage_for

# The values of cudaDataType_t by the dtype of each storage type, cublasComputeType_t and cublasGemmAlgo_t.
_TYPES = {Storage.FLOAT32.dtype: 0, Storage.FLOAT16.dtype: 2, Storage.BFLOAT16.dtype: 14}
_IN_FLOAT32, _IN_TF32, _ANY_ALGORITHM = 68, 77, -1
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
# The workspace sizes that cuBLAS's guide recommends. Without a workspace, cuBLAS puts an allocation in the graph.
_WORKSPACE, _WORKSPACE_FROM_HOPPER, _HOPPER = 4 << 20, 32 << 20, 90


class Matrices(NamedTuple):
    """One matrix or a batch of them, as they lie in memory."""

    batch: int
    rows: int
    columns: int
    transposed: bool


class _Cublas:
    def __init__(self, gpu: Gpu, bindings: Any) -> None:
        self._xp, self._bindings, self._handle = gpu.xp, bindings, bindings.create()
        self._lock = gpu.exclusive
        self._workspace_bytes = _WORKSPACE_FROM_HOPPER if gpu.compute_capability >= _HOPPER else _WORKSPACE

    def multiply(self, a: Any, b: Any, y: Any, left: Matrices, right: Matrices, precision: Precision) -> None:
        # Since cuBLAS is column-major, it is asked for Y.T = B.T @ A.T.
        rows, depth = (left.columns, left.rows) if left.transposed else (left.rows, left.columns)
        columns = right.rows if right.transposed else right.columns
        kind, workspace = _TYPES[y.dtype], self._xp.empty(self._workspace_bytes, np.uint8)
        operands = [
            argument
            for array, each in ((b, right), (a, left))
            for argument in (array.data.ptr, kind, each.columns, each.rows * each.columns * (each.batch > 1))
        ]
        with self._lock:
            self._bindings.set_stream(self._handle, self._xp.cuda.get_current_stream().ptr)
            self._bindings.set_workspace(self._handle, workspace.data.ptr, self._workspace_bytes)
            self._bindings.gemm_strided_batched_ex(
                self._handle,
                *(int(right.transposed), int(left.transposed), columns, rows, depth, _ONE.ctypes.data, *operands),
                *(_ZERO.ctypes.data, y.data.ptr, kind, columns, rows * columns, max(left.batch, right.batch)),
                _IN_TF32 if precision != "float32" and y.itemsize == 4 else _IN_FLOAT32,
                _ANY_ALGORITHM,
            )


@functools.cache
def _cublas(gpu: Gpu) -> _Cublas | None:
    try:
        bindings = importlib.import_module("nvmath.bindings.cublas")
    except (ImportError, OSError, RuntimeError):
        return None
    with gpu.computing():
        try:
            return _Cublas(gpu, bindings)
        except (bindings.cuBLASError, OSError, RuntimeError):  # no memory for a handle, or cuBLAS itself is missing
            return None


def multiplier(gpu: Gpu, precision: Precision) -> Callable[..., None] | None:
    """Returns a GEMM to call with A, B, Y and the `Matrices` of A and B, or None without cuBLAS."""
    cublas = _cublas(gpu)
    return functools.partial(cublas.multiply, precision=precision) if cublas else None


def choose(gpu: Gpu, op: Operator, request: KernelRequest) -> Kernel | None:
    if (cublas := _cublas(gpu)) is None:
        return None
    a: Any = request.inputs[0].shape
    b: Any = request.inputs[1].shape
    if isinstance(op, FC):
        return _Linear(gpu, cublas, request, _flattened(a, op.axis, False), _flattened(b, op.axis_w, True))
    if isinstance(op, MatMul) and len(request.inputs) == 2:
        return _product(
            gpu, cublas, request, _flattened(a, op.axis_a, op.trans_a), _flattened(b, op.axis_b, op.trans_b)
        )
    if isinstance(op, BatchMatMul) and min(len(a), len(b)) >= 2:
        left = Matrices(math.prod(a[:-2]), a[-2], a[-1], op.trans_a)
        right = Matrices(math.prod(b[:-2]), b[-2], b[-1], op.trans_b)
        y: Any = request.outputs[0].shape
        if {left.batch, right.batch} <= {1, math.prod(y[:-2])}:  # a partly broadcast batch has no single stride
            return _product(gpu, cublas, request, left, right)
    return None


def _product(gpu: Gpu, cublas: _Cublas, request: KernelRequest, left: Matrices, right: Matrices) -> Kernel | None:
    """A product with one invariant matrix is a linear layer. Any other stays in float32, and takes no epilogue."""
    has_epilogue = request.epilogue != Epilogue()
    if right.batch == 1 and not left.transposed:  # one tall product is faster than a batch of them
        left = Matrices(1, left.batch * left.rows, left.columns, False)
    if (
        right.batch == 1
        and 1 in request.invariant
        and (has_epilogue or storage_for(request.precision) is not Storage.FLOAT32)
    ):
        return _Linear(gpu, cublas, request, left, right)
    return None if has_epilogue else _Gemm(cublas, request, left, right)


def _flattened(shape: tuple[int, ...], axis: int, transposed: bool) -> Matrices:
    return Matrices(1, math.prod(shape[:axis]), math.prod(shape[axis:]), transposed)


class _Gemm(Kernel):
    def __init__(self, cublas: _Cublas, request: KernelRequest, left: Matrices, right: Matrices) -> None:
        self._multiply = functools.partial(cublas.multiply, left=left, right=right, precision=request.precision)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        self._multiply(*inputs, *outputs)


class _Linear(_Gemm):
    """A product with weights in the precision's storage type, and then any bias and epilogue."""

    def __init__(self, gpu: Gpu, cublas: _Cublas, request: KernelRequest, x: Matrices, w: Matrices) -> None:
        super().__init__(cublas, request, x, w)
        self.weights = range(1, len(request.inputs))
        self.takes = self.gives = MemoryFormat(storage=storage_for(request.precision))
        self._gpu, self._rows, self._width = gpu, w.rows, w.rows if w.transposed else w.columns
        is_bare = len(request.inputs) == 2 and request.epilogue == Epilogue()
        self._epilogue = None if is_bare else EpiloguePass(gpu, self.gives, self._width, 1, request.epilogue)

    def prepare(self, weights: Sequence[Array], scale: Array | None, shift: Array | None) -> tuple[Any, ...]:
        w = weights[0]
        if self.gives.is_narrow or not w.flags.c_contiguous:  # otherwise it is not copied, since it may be very large
            w = repacked(self._gpu, w.reshape(1, self._rows, -1), self.gives)
        return w, scale, folded_bias(self._gpu, weights[1:], scale, shift, self._width, self.gives)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        w, scale, bias = prepared
        self._multiply(inputs[0], w, outputs[0])
        if self._epilogue:
            self._epilogue(outputs[0], scale, bias, residual)


def choose_gradient(gpu: Gpu, op: FCGradient, request: KernelRequest) -> Kernel | None:
    if (multiply := multiplier(gpu, request.precision)) is None:
        return None
    return _FCGradients(gpu, multiply, request)


class _FCGradients(Kernel):
    def __init__(self, gpu: Gpu, multiply: Callable[..., None], request: KernelRequest) -> None:
        (_, w, dy), width = map(elements, request.inputs), elements(request.outputs[1])
        self._multiply, self._sum = multiply, Launcher(gpu, "columns", "sum_columns")
        self._sizes = dy // width, w // width, width

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        (x, w, dy), (dw, db, *dx), (rows, features, width) = inputs, outputs, self._sizes
        if dx:
            self._multiply(dy, w, *dx, Matrices(1, rows, width, False), Matrices(1, width, features, False))
        self._multiply(dy, x, dw, Matrices(1, rows, width, True), Matrices(1, rows, features, False))
        self._sum.columns((1, rows, width), dy, db)
