"""Follow the regularised leader (FTRL-Proximal), whose L1 penalty makes weights exactly 0."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.operators.base import check_one_element
from blobflow.operators.sparse.scatter import check_rows
from blobflow.operators.train.optimizers.base import (
    INDEX,
    NEW_P,
    TABLE,
    G,
    Optimizer,
    P,
    scalar,
)
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Port
from blobflow.runtime.op.registry import register

_NZ, _ALPHA = Port("NZ", like="P"), Port("alpha", FLOATS, optional=True)


class FtrlRule(Optimizer):
    outputs = (NEW_P, _NZ)
    is_elementwise = False
    alpha: float | None = arg(default=None, doc="The rate, unless it is an input. By default, 0.005.")
    beta: float = arg(default=1.0, doc="Added to the root of N.")
    lambda1: float = arg(default=0.001, doc="The L1 penalty.")
    lambda2: float = arg(default=0.001, doc="The L2 penalty.")

    def check(self) -> None:
        if self.alpha is not None and len(self.site.inputs) == len(self.inputs):
            raise NetError("alpha is given both as an argument and as an input")

    def state(self, p: Spec, nz: Spec, *alpha: Spec) -> tuple[Spec, Spec]:
        if conflict(product(nz.shape), product((*p.shape, 2))):
            raise ShapeError(f"P has shape {show(p.shape)}, but NZ has {show(nz.shape)}, not two numbers for each")
        for spec in alpha:
            check_one_element(spec, "alpha")
        return p, nz

    def rate(self, p: Array, *alpha: Array) -> Any:
        return scalar(alpha[0], p) if alpha else 0.005 if self.alpha is None else self.alpha

    def rule(self, rate: Any, p: Array, nz: Array, g: Array) -> Sequence[Array]:
        """P and G are matrices, and NZ has a pair for each of their elements."""
        pairs = nz.reshape(*p.shape, 2)
        n = pairs[..., 0] + g * g
        z = pairs[..., 1] + g - (np.sqrt(n) - np.sqrt(pairs[..., 0])) / rate * p
        p = self.shrunk(z) / ((self.beta + np.sqrt(n)) / rate + self.lambda2)
        return p, self.xp.stack([n, z], axis=2).reshape(nz.shape)

    def shrunk(self, z: Array) -> Any:
        """Returns -Z after the soft threshold of the L1 penalty."""
        return np.minimum(np.maximum(z, -self.lambda1), self.lambda1) - z


@register
class Ftrl(FtrlRule):
    """Computes P anew from NZ, which holds a pair for each element: the sum of G ** 2, and a corrected sum of G."""

    inputs = (P, _NZ, G, _ALPHA)

    def infer(self, p: Spec, nz: Spec, g: Spec, *alpha: Spec) -> tuple[Spec, Spec]:
        self.check_sizes(p, G=g)
        return self.state(p, nz, *alpha)

    def run(self, p: Array, nz: Array, g: Array, *alpha: Array) -> tuple[Array, Array]:
        matrix = math.prod(g.shape[:1]), math.prod(g.shape[1:])
        new, nz = self.rule(self.rate(p, *alpha), p.reshape(matrix), nz, g.reshape(matrix))
        return new.reshape(p.shape), nz


@register
class GFtrl(Ftrl):
    """Ftrl with a group lasso: the weights of one input feature, along the first axis, become 0 together."""

    def shrunk(self, z: Array) -> Any:
        norm, threshold = np.sqrt((z * z).sum(axis=0, keepdims=True)), self.lambda1 * math.sqrt(z.shape[0])
        return np.where(norm > threshold, z * (threshold / norm - 1), 0)


@register
class SparseFtrl(FtrlRule):
    """Ftrl on the rows at the indices, with a row of G for each. Repeats of an index apply one after another."""

    inputs = (TABLE, _NZ, INDEX, G, _ALPHA)

    def infer(self, p: Spec, nz: Spec, indices: Spec, g: Spec, *alpha: Spec) -> tuple[Spec, Spec]:
        check_rows("G", g, indices, p)
        return self.state(p, nz, *alpha)

    def run(self, p: Array, nz: Array, indices: Array, g: Array, *alpha: Array) -> tuple[Array, ...]:
        return self.sparse(self.rule, [self.rate(p, *alpha)], (p, nz), indices, g)
