"""What the optimizers share: their ports, and the application of an update rule to tensors or to rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from blobflow.operators.base import Caffe2Operator, check_one_element, elements
from blobflow.operators.common.arrays import check_range
from blobflow.operators.sparse.tables import next_version
from blobflow.proto.errors import ShapeError
from blobflow.runtime.compile.rewrites.elementwise import FusedElementwise
from blobflow.runtime.devices import CPU, Device, move
from blobflow.runtime.gradient import refuses
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.formula import Formula, Tracer
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.tracing import primitive
from blobflow.runtime.op.base import FLOATS, INDICES, Port
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.runtime.op.tuning import Kernel, KernelRequest

WIDE_FLOATS = tuple(dtype for dtype in FLOATS if dtype != np.float16)  # in float16, epsilon and G ** 2 underflow
_WORTH_COMPILING = 1 << 14  # elements of a sparse update
_ROUND_ELEMENTS = 64  # the cost of an index in elements, since NumPy needs a pass for each repeat of one
P, TABLE = Port("P", WIDE_FLOATS), Port("P", WIDE_FLOATS, rank=1, or_more=True)
G, M, V, H = (Port(name, like="P") for name in "GMVH")
NEW_P = Port("P", like="P")
LR = Port("lr", FLOATS)
INDEX = Port("indices", INDICES, host=True, by_value=False)

# An update rule takes some scalars, such as the rate, and then the state tensors and the gradient, all of one shape. It
# returns the new state, and then any further outputs.
UpdateRule = Callable[..., Sequence[Array]]


class Optimizer(Caffe2Operator):
    """Applies an update rule to whole tensors or to some of their rows. As in Caffe2, only their sizes must agree."""

    allocates = True
    gradient = refuses("it updates parameters")
    is_elementwise: ClassVar[bool] = True  # if not, its sparse rule takes whole rows, of any width for each state

    def check_inputs(self, p: Spec, lr: Spec, **others: Spec) -> None:
        check_one_element(lr, "lr")
        self.check_sizes(p, **others)

    def check_sizes(self, p: Spec, **others: Spec) -> None:
        for name, other in others.items():
            if conflict(product(other.shape), product(p.shape)):
                raise ShapeError(f"P has shape {show(p.shape)}, but {name} has {show(other.shape)}")

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        """Counts one operation for each element of G, which in a sparse update is far smaller than P."""
        return Cost(others=size_of(inputs[[port.name for port in self.inputs].index("G")]))

    def dense(self, rule: UpdateRule, scalars: Sequence[Any], state: Sequence[Array], g: Array) -> tuple[Array, ...]:
        # For a small tensor, reshaping is half the time.
        if g.ndim and state[0].shape == state[1].shape == state[-1].shape == g.shape:
            return tuple(rule(*scalars, *state, g))
        results = rule(*scalars, *(array.reshape(-1) for array in (*state, g)))
        return tuple(result.reshape(like.shape) for result, like in zip(results, (*state, g, g), strict=False))

    def sparse(
        self,
        rule: UpdateRule,
        scalars: Sequence[Any],
        state: Sequence[Array],
        indices: Array,
        g: Array,
        extras: int | None = None,
    ) -> tuple[Array, ...]:
        """Returns the new state, and `extras` further results of the rule: by default, one for each output left."""
        indices = indices.astype(np.int64, order="C")  # a copy, so that no other thread can change them after the check
        check_range(indices, 0, state[0].shape[0], "index")
        extras = len(self.site.outputs[len(state) :]) if extras is None else extras
        return tuple(updated_rows(self.site.device, rule, state, indices, g, scalars, extras))


@primitive
def updated_rows(
    device: Device,
    rule: UpdateRule,
    state: Sequence[Array],
    indices: Array,
    g: Array,
    scalars: Sequence[Any],
    extras: int,
) -> Sequence[Array]:
    """Applies the rule to the rows at `indices`, and returns the new state and `extras` further outputs.

    Repeats of an index apply one after another. Without a compiled kernel this takes several rounds, of which round r
    updates the r-th occurrence of every index.
    """
    count, width, owner = len(state[0]), math.prod(state[0].shape[1:]), cast(Any, rule).__self__
    # State with another first dimension than P is copied whole, since `next_version` tracks changes by row.
    versions = [next_version(x, indices) if x.shape[:1] == (count,) else (x.copy(),) * 2 for x in state]
    tables = [written.reshape(count, written.size // max(count, 1)) for _, written in versions]
    indices, rows = indices.reshape(-1), g.reshape(indices.size, width)
    further = [device.xp.empty(rows.shape, g.dtype) for _ in range(extras)]
    if (
        device is CPU
        and owner.is_elementwise
        and rows.size
        and rows.size + _ROUND_ELEMENTS * len(rows) >= _WORTH_COMPILING
    ):
        updaters, key = vars(owner).setdefault("_updaters", {}), (rule.__name__, g.dtype, width == 1)
        if key not in updaters:
            from blobflow.operators.common.scatter_kernels import row_updater

            updaters[key] = row_updater(rule, g.dtype, len(scalars), len(tables), width)
        updaters[key](np.array(scalars, g.dtype), indices, np.ascontiguousarray(rows), *tables, *further)
    elif rows.size:
        order = indices.argsort(kind="stable")
        ordered = indices[order]
        rounds = np.arange(len(order)) - ordered.searchsorted(ordered)
        order = order[rounds.argsort(kind="stable")]
        positions, targets = move(order, device), move(indices[order], device)
        for start, stop in itertools.pairwise(itertools.accumulate(np.bincount(rounds).tolist(), initial=0)):
            here, there = positions[start:stop], targets[start:stop]
            results = rule(*scalars, *(table.take(there, axis=0) for table in tables), rows.take(here, axis=0))
            for table, result in zip(tables, results, strict=False):
                table[there] = result
            for extra, result in zip(further, results[len(tables) :], strict=False):
                extra[here] = result
    return *(value for value, _ in versions), *(extra.reshape(g.shape) for extra in further)


def check_row_state(name: str, state: Spec, p: Spec) -> None:
    if conflict(product(state.shape), p.shape[0]):
        raise ShapeError(f"{name} has shape {show(state.shape)}, but needs a number for each of P's {p.shape[0]} rows")


def scalar(number: Array, p: Array) -> Array:
    """Returns a tensor of one element, such as the rate, with no dimensions and in the dtype of P."""
    return number.reshape(()).astype(p.dtype, copy=False)


def fused(request: KernelRequest, expression: UpdateRule) -> Kernel | None:
    """Returns a GPU kernel that fuses the rule into one pass with bit-identical results, or None if not worth it."""
    first, size = request.inputs[0], elements(request.inputs[0])
    if not request.hot:
        return None
    tracer = Tracer(first.dtype)
    others = [tracer.operand((i, (1, elements(x))), x.dtype) for i, x in list(enumerate(request.inputs))[1:]]
    results: Any = expression(tracer.input, *(term.astype(first.dtype) for term in others))
    by_column = tuple(isinstance(item, tuple) and item[1][1] > 1 for item in tracer.operands)
    formula = Formula(tuple(tracer.steps), by_column, tuple(term.step for term in results[: len(request.outputs)]))
    return FusedElementwise(formula, tracer.operands, size, request.device)
