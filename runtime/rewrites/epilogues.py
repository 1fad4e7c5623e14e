"""Finds the scales, shifts, residual and activation after a convolution or a product that its kernel can take in.

They are recognised by their expressions, so any elementwise operator that amounts to one of them counts.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from blobflow.runtime.formula import Tracer, Untraceable
from blobflow.runtime.rewrites.block import Block, Call
from blobflow.runtime.rewrites.tracing import trace
from blobflow.runtime.tuning import Epilogue
from blobflow.runtime.values import Array


class _Input(NamedTuple):
    value: int
    shape: tuple[int, ...]  # in as many dimensions as the output has
    is_whole: bool  # it has the output's shape as it is, so that a kernel can take both in one form


@dataclass(frozen=True)
class Tail:
    calls: tuple[Call, ...] = ()
    epilogue: Epilogue = Epilogue()
    # The affine part: an operation each, with a number or else the next of `parameters`.
    terms: tuple[tuple[str, float | None], ...] = ()
    parameters: tuple[int, ...] = ()
    residual: int | None = None


def find_tails(block: Block) -> dict[Call, Tail]:
    readers, steady = block.readers(), block.from_steady()
    tails, taken = {}, set[Call]()
    for call in block.calls:
        is_head = call.placement and hasattr(call.node.op, "channel_of") and call not in taken
        if is_head and len(call.outputs) == 1 and block.is_dense(call):
            tail = _longest(block, call, readers, steady, taken)
            taken.update(tail.calls)
            tails[call] = tail
    return tails


def _longest(
    block: Block, head: Call, readers: Mapping[int, Sequence[Call]], steady: Collection[int], taken: set[Call]
) -> Tail:
    tail, value = Tail(), head.outputs[0]
    output = block.spec(value)
    axis = head.node.op.channel_of(output)
    while value not in block.leaving and len(readers.get(value, ())) == 1:
        (call,) = readers[value]
        if call in taken or not (call.elementwise and call.device == head.device and block.is_dense(call)):
            break
        result = block.spec(call.outputs[0])
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            break
        try:
            tail = _extended(block, tail, call, value, axis, steady)
        except Untraceable:
            break
        value = call.outputs[0]
    return tail


def _extended(block: Block, tail: Tail, call: Call, value: int, axis: int, steady: Collection[int]) -> Tail:
    output = block.spec(value)
    tracer = Tracer(output.dtype)

    def term_for(other: int, shape: tuple[int, ...]) -> Any:
        if other == value and shape == output.shape:
            return tracer.input
        spec = block.spec(other)
        return tracer.operand(_Input(other, shape, spec.shape == shape == output.shape), spec.dtype)

    result, latest = trace(block, call, term_for), 0
    for number, step in enumerate(tracer.steps[1:], 1):
        if step.name == "operand":
            continue
        if len(step.arguments) != 2 or latest not in step.arguments or step.dtype != output.dtype:
            raise Untraceable
        first, second = step.arguments
        other = tracer.steps[second if first == latest else first]
        if other.name != "operand" or (first != latest and step.name in ("subtract", "divide")):
            raise Untraceable
        tail, latest = _with_step(tail, step.name, tracer.operands[other.arguments[0]], axis, steady), number
    if result.step != latest:
        raise Untraceable
    return replace(tail, calls=(*tail.calls, call))


def _with_step(tail: Tail, name: str, operand: Any, axis: int, steady: Collection[int]) -> Tail:
    epilogue, is_number = tail.epilogue, not isinstance(operand, _Input)
    clamped = epilogue.low is not None or epilogue.high is not None
    if name == "maximum" and is_number and not clamped and not np.isnan(operand):
        return replace(tail, epilogue=replace(epilogue, low=float(operand)))
    if name == "minimum" and is_number and epilogue.high is None and not np.isnan(operand):
        return replace(tail, epilogue=replace(epilogue, high=float(operand)))
    if clamped or epilogue.residual or name not in ("add", "subtract", "multiply", "divide"):
        raise Untraceable
    if is_number:
        return replace(tail, epilogue=Epilogue(affine=True), terms=(*tail.terms, (name, float(operand))))
    if name == "add" and operand.is_whole:
        return replace(tail, epilogue=replace(epilogue, residual=True), residual=operand.value)
    if operand.value in steady and all(size == 1 for i, size in enumerate(operand.shape) if i != axis):
        terms, parameters = (*tail.terms, (name, None)), (*tail.parameters, operand.value)
        return replace(tail, epilogue=Epilogue(affine=True), terms=terms, parameters=parameters)
    raise Untraceable


def scale_and_shift(
    terms: Sequence[tuple[str, float | None]], parameters: Sequence[Array], like: Array
) -> tuple[Array, Array]:
    """The affine part as one scale and one shift. `like` is a vector of zeros, one for each channel."""
    scale, shift, remaining = like + 1, like, iter(parameters)
    for name, number in terms:
        operand: Any = next(remaining).reshape(-1) if number is None else number
        shift = getattr(np, name)(shift, operand)
        if name in ("multiply", "divide"):
            scale = getattr(np, name)(scale, operand)
    return scale, shift
