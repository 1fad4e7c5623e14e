"""Which module has the tuned GPU kernel of each operator."""

from collections.abc import Callable
from typing import Any

from blobflow.operators.kernels.gpu import (
    concat_kernels,
    conv_gradient_kernels,
    conv_kernels,
    linear_gradient_kernels,
    linear_kernels,
    loss_kernels,
    norm_kernels,
    pool_gradient_kernels,
    pool_kernels,
    segments_kernels,
    softmax_kernels,
)
from blobflow.operators.math.linear import FC, FCGradient, MatrixProduct
from blobflow.operators.nn.conv import Convolution, ConvolutionGradient
from blobflow.operators.nn.local_norm import LRN
from blobflow.operators.nn.norm import InstanceNorm
from blobflow.operators.nn.pool import Pool, PoolGradient
from blobflow.operators.nn.softmax import Softmax
from blobflow.operators.sparse.segments import LengthsReduction, SparseLengthsReduction
from blobflow.operators.tensor.joining import Concat
from blobflow.operators.train.cross_entropy import SoftmaxWithLoss, SoftmaxWithLossGradient
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import Kernel, KernelRequest

_CHOOSERS: dict[Any, Callable[[Any, KernelRequest], Kernel | None]] = {
    Concat: concat_kernels.choose,
    Convolution: conv_kernels.choose,
    ConvolutionGradient: conv_gradient_kernels.choose,
    FC | MatrixProduct: linear_kernels.choose,
    FCGradient: linear_gradient_kernels.choose,
    SoftmaxWithLoss | SoftmaxWithLossGradient: loss_kernels.choose,
    LRN | InstanceNorm: norm_kernels.choose,
    Pool: pool_kernels.choose,
    PoolGradient: pool_gradient_kernels.choose,
    LengthsReduction | SparseLengthsReduction: segments_kernels.choose,
    Softmax: softmax_kernels.choose,
}


def choose(op: Operator, request: KernelRequest) -> Kernel | None:
    return next((chooser(op, request) for kind, chooser in _CHOOSERS.items() if isinstance(op, kind)), None)
