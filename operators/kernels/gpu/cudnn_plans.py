"""Execution plans for convolutions, their gradients and attention, from cuDNN's optional frontend."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.gpu import LEAST_FOR_NEW_LIBRARIES
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.op.tuning import Precision, storage_for

_RELU, _UNBOUNDED = (0, math.inf), (-math.inf, math.inf)
FUSED_BOUNDS = (_RELU, _UNBOUNDED)
_MAX_WORKSPACE = 1 << 30
# Engines with these numerical notes are nondeterministic, or less precise than was asked for.
_NEVER = ("NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13")
_NOT_IN_FLOAT32 = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")
# Summed over a batch, Winograd's filter gradient is off by more than 1e-5.
_NOT_IN_FLOAT32_FILTER_GRADIENT = ("WINOGRAD", "WINOGRAD_TILE_4x4")
_CUDNN_9_11 = 91100
_TYPES = {Storage.FLOAT32: "FLOAT", Storage.FLOAT16: "HALF", Storage.BFLOAT16: "BFLOAT16"}


class Problem(NamedTuple):
    """The description of one convolution, and the key under which its plan is cached."""

    batch: int
    channels: int  # of the image
    filters: int
    group: int
    window: Window
    transposed: bool  # the data gradient (dgrad), which is also a transposed convolution
    channels_last: bool
    precision: Precision
    # With `fused`, the plan goes on to add a residual if there is one, add a bias, and clamp.
    fused: bool = False
    residual: bool = False
    bounds: tuple[float, float] = _UNBOUNDED
    to_filters: bool = False  # the weight gradient (wgrad), from the image and the output's gradient


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


class Attention(NamedTuple):
    """The description of one scaled dot-product attention, and the key under which its plan is cached."""

    tensors: tuple[Strided, ...]  # Q, K, V and the output, each as (batch, heads, sequence, features)
    bias: Strided | None
    scale: float
    storage: Storage


@functools.cache
def _library(gpu: Gpu) -> tuple[Any, Any] | None:
    """Returns the `cudnn` module and a handle, or None if cuDNN cannot be used on this GPU."""
    try:
        import cudnn

        if gpu.compute_capability < LEAST_FOR_NEW_LIBRARIES and cudnn.backend_version() >= _CUDNN_9_11:
            warnings.warn(
                f"convolutions on {gpu.name} run on slower kernels, since cuDNN 9.11 dropped V100 and Pascal GPUs: "
                'install "nvidia-cudnn-cu12<9.11"',
                stacklevel=1,
            )
            return None
        return cudnn, cudnn.create_handle()
    except (ImportError, OSError, RuntimeError):  # the frontend may be there without cuDNN itself
        return None


def _barred_notes(problem: Problem) -> tuple[str, ...]:
    """The numerical notes that rule an engine out. Engines' numbers and tags change between releases of cuDNN."""
    if problem.precision != "float32":
        return _NEVER
    return _NEVER + _NOT_IN_FLOAT32 + (_NOT_IN_FLOAT32_FILTER_GRADIENT if problem.to_filters else ())


class Plan:
    """A built cuDNN graph. A subclass describes its operations."""

    def __init__(
        self, gpu: Gpu, library: tuple[Any, Any], storage: Storage, barred_notes: Sequence[str], compiles: bool
    ) -> None:
        """`compiles` allows the engines that are compiled at run time, which takes about a second for each plan."""
        self._gpu, self._xp, (self._cudnn, self._handle) = gpu, gpu.xp, library
        cudnn = self._cudnn
        self._type = getattr(cudnn.data_type, _TYPES[storage])
        self._graph = graph = cudnn.pygraph(
            handle=self._handle,
            io_data_type=self._type,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
        )
        tensors = self._describe()
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred_notes])
        if not compiles:
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
        graph.deselect_workspace_greater_than(_MAX_WORKSPACE)
        graph.check_support()
        graph.build_plans()
        self._uids, self._workspace = [tensor.get_uid() for tensor in tensors], graph.get_workspace_size()

    def run(self, arrays: Sequence[Any]) -> None:
        """Takes an array for each tensor that `_describe` returns, with its axes in memory order."""
        workspace = self._xp.empty(self._workspace, np.uint8) if self._workspace else None
        addresses = {uid: array.data.ptr for uid, array in zip(self._uids, arrays, strict=True)}
        with self._gpu.exclusive:
            self._cudnn.set_stream(handle=self._handle, stream=self._xp.cuda.get_current_stream().ptr)
            self._graph.execute(addresses, 0 if workspace is None else workspace.data.ptr, handle=self._handle)

    def _describe(self) -> list[Any]:
        raise NotImplementedError


class _AttentionPlan(Plan):
    def __init__(self, gpu: Gpu, library: tuple[Any, Any], problem: Attention) -> None:
        self._problem = problem
        super().__init__(gpu, library, problem.storage, ("NONDETERMINISTIC",), compiles=True)

    def _describe(self) -> list[Any]:
        """Returns Q, K, V, the bias if there is one, and the output."""
        (*operands, result), bias = self._problem.tensors, self._problem.bias
        inputs = [
            self._graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=self._type)
            for x in (*operands, bias)
            if x
        ]
        q, k, v = inputs[:3]
        y, _ = self._graph.sdpa(
            q=q, k=k, v=v, generate_stats=False, attn_scale=self._problem.scale, bias=inputs[3] if bias else None
        )
        y.set_output(True).set_data_type(self._type).set_dim(list(result.shape)).set_stride(list(result.strides))
        return [*inputs, y]


class _ConvolutionPlan(Plan):
    def __init__(self, gpu: Gpu, library: tuple[Any, Any], problem: Problem) -> None:
        self._problem = problem
        super().__init__(gpu, library, storage_for(problem.precision), _barred_notes(problem), compiles=False)

    def _describe(self) -> list[Any]:
        """Returns X, the filters, the residual and the bias if the plan has them, and Y."""
        graph, problem, window = self._graph, self._problem, self._problem.window
        extra = max(0, 2 - len(window.image))  # cuDNN has no convolution of one dimension

        def spatial(values: Sequence[int], absent: int = 1) -> list[int]:
            return [absent] * extra + list(values)

        image = [problem.batch, problem.channels, *spatial(window.image)]
        mapped = [problem.batch, problem.filters, *spatial(window.output)]
        given, result = (mapped, image) if problem.transposed else (image, mapped)
        filters = [problem.filters, problem.channels // problem.group, *spatial(window.kernel)]
        second, result = (result, filters) if problem.to_filters else (filters, result)
        x, w = self._tensor(given), self._tensor(second)
        geometry = {
            "pre_padding": spatial(window.before, 0),
            "post_padding": spatial(window.after, 0),
            "stride": spatial(window.strides),
            "dilation": spatial(window.dilations),
        }
        tensors = [x, w]
        if problem.to_filters:
            y = graph.conv_wgrad(image=x, loss=w, **geometry)
        elif problem.transposed:
            y = graph.conv_dgrad(loss=x, filter=w, **geometry)
        else:
            y = graph.conv_fprop(x, w, **geometry)
        if problem.fused:  # in the order for which cuDNN has kernels ready
            if problem.residual:
                tensors.append(self._tensor(result))
                y = graph.add(y, tensors[-1])
            tensors.append(self._tensor([1, result[1], *[1] * (len(result) - 2)]))
            y = graph.bias(y, tensors[-1])
            y = graph.relu(y) if problem.bounds == _RELU else y
        y.set_output(True).set_data_type(self._type).set_dim(result).set_stride(self._strides(result))
        return [*tensors, y]

    def _tensor(self, dims: list[int]) -> Any:
        return self._graph.tensor(dim=dims, stride=self._strides(dims), data_type=self._type)

    def _strides(self, dims: list[int]) -> list[int]:
        if not self._problem.channels_last:
            return [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
        return [math.prod(dims[1:]), 1, *(dims[1] * math.prod(dims[axis + 1 :]) for axis in range(2, len(dims)))]


@functools.lru_cache(maxsize=1024)
def plan_for(gpu: Gpu, problem: Problem | Attention) -> Plan | None:
    with gpu.computing(), gpu.exclusive:
        if (library := _library(gpu)) is None:
            return None
        try:
            if isinstance(problem, Attention):
                return _AttentionPlan(gpu, library, problem)
            return _ConvolutionPlan(gpu, library, problem)
        except (library[0].cudnnGraphNotSupportedError, RuntimeError, ValueError):
            return None
