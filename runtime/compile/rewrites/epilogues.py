"""Finds the scales, shifts, residual and activation after a convolution or a product that its kernel can take in.

They are recognised by their expressions, so any elementwise operator that amounts to one of them counts.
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
    value: int
    shape: tuple[int, ...]  # in as many dimensions as the output has
    is_whole: bool  # it has the output's shape as it is, so that a kernel can take both in one form


@dataclass(frozen=True)
class EpilogueMatch:
    calls: tuple[Call, ...] = ()
    epilogue: Epilogue = Epilogue()
    # The affine part: an operation each, with a number or else the next of `parameters`.
    terms: Terms = ()
    parameters: tuple[int, ...] = ()
    residual: int | None = None


def find_tails(block: Block) -> dict[Call, EpilogueMatch]:
    readers, invariant = block.readers(), block.from_invariants()
    tails, taken = {}, set[Call]()
    for call in block.calls:
        is_head = call.placement and overrides(call.node.op, Operator.channel_of) and call not in taken
        if is_head and len(call.outputs) == 1 and block.is_dense(call):
            # Whether parameters can be folded is checked as the weights are prepared, which waits for a GPU.
            # So they are folded only into weights that are prepared once, and not at every step of training.
            foldable = invariant if invariant.issuperset(call.inputs[1:]) else ()
            tail = _longest(block, call, readers, foldable, taken)
            taken.update(tail.calls)
            tails[call] = tail
    return tails


def _longest(
    block: Block, head: Call, readers: Mapping[int, Sequence[Call]], invariant: Collection[int], taken: set[Call]
) -> EpilogueMatch:
    tail, value = EpilogueMatch(), head.outputs[0]
    output = block.spec(value)
    axis = head.node.op.channel_of(output)
    while value not in block.live_out and len(readers.get(value, ())) == 1:
        (call,) = readers[value]
        if call in taken or not (call.elementwise and call.device == head.device and block.is_dense(call)):
            break
        result = block.spec(call.outputs[0])
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            break
        try:
            tail = _extended(block, tail, call, value, axis, invariant)
        except Untraceable:
            break
        value = call.outputs[0]
    return tail


def _extended(
    block: Block, tail: EpilogueMatch, call: Call, value: int, axis: int, invariant: Collection[int]
) -> EpilogueMatch:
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
        tail, latest = _with_step(tail, step.name, tracer.operands[other.arguments[0]], axis, invariant), number
    if result.step != latest:
        raise Untraceable
    return replace(tail, calls=(*tail.calls, call))


def _with_step(tail: EpilogueMatch, name: str, operand: Any, axis: int, invariant: Collection[int]) -> EpilogueMatch:
    epilogue, is_number = tail.epilogue, not isinstance(operand, _Input)
    clamped = epilogue.low is not None or epilogue.high is not None
    if name == "maximum" and is_number and not clamped and not np.isnan(operand):
        return replace(tail, epilogue=replace(epilogue, low=float(operand)))
    if name == "minimum" and is_number and epilogue.high is None and not np.isnan(operand):
        return replace(tail, epilogue=replace(epilogue, high=float(operand)))
    if clamped or epilogue.residual or name not in ("add", "subtract", "multiply", "divide"):
        raise Untraceable
    if is_number:
        terms: Terms = (*tail.terms, (name, float(operand)))
        with np.errstate(all="ignore"):
            numbers = [term for term in terms if term[1] is not None]
            if not scale_and_shift(numbers, (), np.zeros(1, operand.dtype))[2]:
                raise Untraceable
        return replace(tail, epilogue=Epilogue(affine=True), terms=terms)
    if name == "add" and operand.is_whole:
        return replace(tail, epilogue=replace(epilogue, residual=True), residual=operand.value)
    if operand.value in invariant and all(size == 1 for i, size in enumerate(operand.shape) if i != axis):
        terms, parameters = (*tail.terms, (name, None)), (*tail.parameters, operand.value)
        return replace(tail, epilogue=Epilogue(affine=True), terms=terms, parameters=parameters)
    raise Untraceable


def _operands(terms: Terms, parameters: Sequence[Array], shape: Sequence[int]) -> Iterator[tuple[str, Any]]:
    """Each term's ufunc by name, with its number or its parameter in this shape."""
    remaining = iter(parameters)
    for name, number in terms:
        yield name, next(remaining).reshape(shape) if number is None else number


def scale_and_shift(terms: Terms, parameters: Sequence[Array], like: Array) -> tuple[Array, Array, Any]:
    """The affine part as one scale and one shift. `like` is a vector of zeros, one for each channel.

    The third result, a boolean on the device, is false if the two would not give the infinities that the terms do.
    """
    scale, shift, foldable = like + 1, like, like == 0
    for name, operand in _operands(terms, parameters, (-1,)):
        shift = getattr(np, name)(shift, operand)
        if name in ("multiply", "divide"):
            scale = scaled(scale, operand if name == "multiply" else 1 / (like + operand))
        foldable &= (abs(scale) <= _LARGEST_SCALE) & np.isfinite(shift)
    return scale, shift, foldable.all()


def apply_tail(tail: EpilogueMatch, y: Array, axis: int, parameters: Sequence[Array], residual: Array | None) -> Array:
    """The tail's steps one by one, as its operators compute them. The channels of `y` lie along `axis`."""
    steps = [*_operands(tail.terms, parameters, (-1, *[1] * (y.ndim - 1 - axis)))]
    for name, operand in (*steps, ("add", residual), ("maximum", tail.epilogue.low), ("minimum", tail.epilogue.high)):
        y = y if operand is None else getattr(np, name)(y, operand)
    return y
