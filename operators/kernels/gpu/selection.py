"""Which module has the tuned GPU kernel of each operator, and of each subgraph."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from blobflow.operators.kernels.gpu.launching import gpu_for
from blobflow.operators.kernels.gpu.per_operator import (
    concat_kernels,
    conv_gradient_kernels,
    conv_kernels,
    linear_kernels,
    norm_kernels,
    pool_kernels,
    segments_kernels,
    softmax_kernels,
)
from blobflow.operators.kernels.gpu.subgraphs.attention_kernels import attention
from blobflow.operators.kernels.gpu.subgraphs.row_kernels import normalisation
from blobflow.operators.math.linear import FC, FCGradient, MatrixProduct
from blobflow.operators.nn.norms.local_norm import LRN
from blobflow.operators.nn.norms.norm import InstanceNorm
from blobflow.operators.nn.softmax import Softmax
from blobflow.operators.nn.windows.conv import Convolution, ConvolutionGradient
from blobflow.operators.nn.windows.pool import Pool, PoolGradient
from blobflow.operators.sparse.segments import LengthsReduction, SparseLengthsReduction
from blobflow.operators.tensor.joining import Concat
from blobflow.operators.train.cross_entropy import SoftmaxWithLoss, SoftmaxWithLossGradient
from blobflow.runtime.compile.rewrites.subgraphs import Subgraph
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.storage import Storage
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Kernel, KernelRecipe, KernelRequest, storage_for

_CHOOSERS: dict[Any, Callable[[Gpu, Any, KernelRequest], Kernel | None]] = {
    Concat: concat_kernels.choose,
    Convolution: conv_kernels.choose,
    ConvolutionGradient: conv_gradient_kernels.choose,
    FC | MatrixProduct: linear_kernels.choose,
    FCGradient: linear_kernels.choose_gradient,
    SoftmaxWithLoss | SoftmaxWithLossGradient: softmax_kernels.choose_loss,
    LRN | InstanceNorm: norm_kernels.choose,
    Pool: pool_kernels.choose,
    PoolGradient: pool_kernels.choose_gradient,
    LengthsReduction | SparseLengthsReduction: segments_kernels.Segments,
    Softmax: softmax_kernels.RowSoftmax,
}


def choose(op: Operator, request: KernelRequest) -> Kernel | None:
    chooser = next((chooser for kind, chooser in _CHOOSERS.items() if isinstance(op, kind)), None)
    has_labels = chooser is softmax_kernels.choose_loss  # which need not be float32
    gpu = chooser and gpu_for(replace(request, inputs=request.inputs[:1]) if has_labels else request)
    return chooser(gpu, op, request) if chooser and gpu else None


def choose_for_subgraph(subgraph: Subgraph, request: KernelRequest) -> KernelRecipe | None:
    (first, *others), gpu, storage = subgraph.operators, gpu_for(request), storage_for(request.precision)
    if gpu is None or (not others and isinstance(first, tuple(_CHOOSERS))):  # such an operator has a kernel of its own
        return None
    with contextlib.suppress(Untraceable):
        return normalisation(gpu, subgraph.result, len(request.inputs))
    with contextlib.suppress(Untraceable):
        return None if storage is Storage.FLOAT32 else attention(gpu, subgraph.result, storage)
    return None
