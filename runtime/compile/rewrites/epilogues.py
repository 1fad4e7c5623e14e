"""Matches epilogues: the elementwise operators after a convolution or GEMM that its kernel can absorb.

An epilogue is per-channel scales and shifts, then a residual add, then a clamp; each part is optional. Operators are
matched by their traced expressions, not their types, so Relu and Clip both count as a clamp.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.ir.formula import Tracer, Untraceable
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator, overrides
from blobflow.runtime.op.tuning import Epilogue, scaled

Terms: TypeAlias = Sequence[tuple[str, float | None]]

# Past this, scaled weights or their partial sums may overflow where the plain operator's do not.
_LARGEST_SCALE = 2.0**30


class _Input(NamedTuple):
    """A tensor operand of a traced operator, other than the value that flows through the epilogue."""

    value: int
    shape: tuple[int, ...]  # padded to the output's rank
    is_full_size: bool  # it has the output's shape without broadcasting, and so can be a residual


@dataclass(frozen=True)
class EpilogueMatch:
    """The `calls` that follow an operator, and the same computation as an `Epilogue` for its kernel."""

    calls: tuple[Call, ...] = ()
    epilogue: Epilogue = Epilogue()
    # The affine part, in order: a ufunc's name with a constant, or with None for the next value in `parameters`.
    terms: Terms = ()
    parameters: tuple[int, ...] = ()
    residual: int | None = None


def find_epilogues(block: Block) -> dict[Call, EpilogueMatch]:
    """Returns the longest epilogue, which may be empty, of each operator that can take one."""
    consumers, invariant = block.consumers(), block.from_invariants()
    matches, taken = {}, set[Call]()
    for call in block.calls:
        is_head = call.placement and call.device != "cpu" and overrides(call.node.op, Operator.channel_of)
        if is_head and call not in taken and len(call.outputs) == 1 and block.is_dense(call):
            # Preparing the weights checks that the parameters are safe to fold, which synchronises with a GPU. So
            # parameters are folded only into invariant weights, not into those that every training step changes.
            foldable = invariant if invariant.issuperset(call.inputs[1:]) else ()
            match = _longest(block, call, consumers, foldable, taken)
            taken.update(match.calls)
            matches[call] = match
    return matches


def _longest(
    block: Block, head: Call, consumers: Mapping[int, Sequence[Call]], invariant: Collection[int], taken: set[Call]
) -> EpilogueMatch:
    match, value = EpilogueMatch(), head.outputs[0]
    output = block.spec(value)
    axis = head.node.op.channel_of(output)
    while value not in block.live_out and len(consumers.get(value, ())) == 1:
        (call,) = consumers[value]
        if call in taken or not (call.elementwise and call.device == head.device and block.is_dense(call)):
            break
        result = block.spec(call.outputs[0])
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            break
        try:
            match = _extended(block, match, call, value, axis, invariant)
        except Untraceable:
            break
        value = call.outputs[0]
    return match


def _extended(
    block: Block, match: EpilogueMatch, call: Call, value: int, axis: int, invariant: Collection[int]
) -> EpilogueMatch:
    """Returns `match` with `call`, the only consumer of `value`, appended. Raises Untraceable if it does not fit."""
    output = block.spec(value)
    tracer = Tracer(output.dtype)

    def term_for(other: int, shape: tuple[int, ...]) -> Any:
        if other == value and shape == output.shape:
            return tracer.input
        spec = block.spec(other)
        return tracer.operand(_Input(other, shape, spec.shape == shape == output.shape), spec.dtype)

    result, latest = block.trace(call, term_for), 0
    for number, step in enumerate(tracer.steps[1:], 1):
        if step.name == "operand":
            continue
        if len(step.arguments) != 2 or latest not in step.arguments or step.dtype != output.dtype:
            raise Untraceable
        first, second = step.arguments
        other = tracer.steps[second if first == latest else first]
        if other.name != "operand" or (first != latest and step.name in ("subtract", "divide")):
            raise Untraceable
        match, latest = _with_step(match, step.name, tracer.operands[other.arguments[0]], axis, invariant), number
    if result.step != latest:
        raise Untraceable
    return replace(match, calls=(*match.calls, call))


def _with_step(match: EpilogueMatch, name: str, operand: Any, axis: int, invariant: Collection[int]) -> EpilogueMatch:
    """Returns `match` extended by the ufunc `name` with `operand`. Raises Untraceable if it does not fit."""
    epilogue, is_number = match.epilogue, not isinstance(operand, _Input)
    clamped = epilogue.low is not None or epilogue.high is not None
    if name == "maximum" and is_number and not clamped and not np.isnan(operand):
        return replace(match, epilogue=replace(epilogue, low=float(operand)))
    if name == "minimum" and is_number and epilogue.high is None and not np.isnan(operand):
        return replace(match, epilogue=replace(epilogue, high=float(operand)))
    if clamped or epilogue.residual or name not in ("add", "subtract", "multiply", "divide"):
        raise Untraceable
    if is_number:
        terms: Terms = (*match.terms, (name, float(operand)))
        with np.errstate(all="ignore"):
            numbers = [term for term in terms if term[1] is not None]
            if not scale_and_shift(numbers, (), np.zeros(1, operand.dtype))[2]:
                raise Untraceable
        return replace(match, epilogue=Epilogue(affine=True), terms=terms)
    if name == "add" and operand.is_full_size:
        return replace(match, epilogue=replace(epilogue, residual=True), residual=operand.value)
    if operand.value in invariant and all(size == 1 for i, size in enumerate(operand.shape) if i != axis):
        terms, parameters = (*match.terms, (name, None)), (*match.parameters, operand.value)
        return replace(match, epilogue=Epilogue(affine=True), terms=terms, parameters=parameters)
    raise Untraceable


def _operands(terms: Terms, parameters: Sequence[Array], shape: Sequence[int]) -> Iterator[tuple[str, Any]]:
    """Yields each term's ufunc name with its operand: the constant, or the next parameter reshaped to `shape`."""
    remaining = iter(parameters)
    for name, number in terms:
        yield name, next(remaining).reshape(shape) if number is None else number


def scale_and_shift(terms: Terms, parameters: Sequence[Array], like: Array) -> tuple[Array, Array, Any]:
    """Reduces the affine terms to `(scale, shift, foldable)`. `like` is a vector of zeros, one for each channel.

    `foldable`, a boolean on the device, is false if the reduced form could overflow where the separate terms do not.
    """
    scale, shift, foldable = like + 1, like, like == 0
    for name, operand in _operands(terms, parameters, (-1,)):
        shift = getattr(np, name)(shift, operand)
        if name in ("multiply", "divide"):
            scale = scaled(scale, operand if name == "multiply" else 1 / (like + operand))
        foldable &= (abs(scale) <= _LARGEST_SCALE) & np.isfinite(shift)
    return scale, shift, foldable.all()


def apply_epilogue(
    match: EpilogueMatch, y: Array, axis: int, parameters: Sequence[Array], residual: Array | None
) -> Array:
    """Computes the epilogue unfused, term by term, as its operators would. The channels of `y` lie along `axis`."""
    steps = [*_operands(match.terms, parameters, (-1, *[1] * (y.ndim - 1 - axis)))]
    for name, operand in (*steps, ("add", residual), ("maximum", match.epilogue.low), ("minimum", match.epilogue.high)):
        y = y if operand is None else getattr(np, name)(y, operand)
    return y
