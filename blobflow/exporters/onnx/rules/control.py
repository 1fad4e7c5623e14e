"""Conditionals, loops and tensor arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.exporters.onnx.registry import rule
from blobflow.exporters.onnx.tracing.control import TensorSequence, cond, joined, loop
from blobflow.exporters.onnx.tracing.functions import concatenate, stack
from blobflow.exporters.onnx.tracing.graph import Type, emit
from blobflow.exporters.onnx.tracing.sizes import is_static
from blobflow.exporters.onnx.tracing.tensor import Operand, Symbol, arange, full, symbol
from blobflow.exporters.onnx.translation import translate
from blobflow.operators.control import control_flow, printing, subnets, tensor_arrays
from blobflow.runtime.ir.formula import Untraceable


def _called(subnet: Any, operands: Sequence[Any]) -> list[Any]:
    return translate(subnet.graph, dict(zip(subnet._parameters, operands, strict=True)), subnet._results)


@rule(subnets.Cond)
def _conditional(op: Any, condition: Operand, *operands: Any) -> Any:
    otherwise, then = (functools.partial(_called, subnet, operands) for subnet in op.subnets)
    return cond(condition, then, otherwise)


@rule(subnets.Loop)
def _loop(op: Any, condition: Operand, *operands: Any) -> Any:
    count = len(op.site.outputs)
    return loop(None, condition, operands[:count], lambda _, *states: _called(op.subnets[0], states + operands[count:]))


@rule(control_flow.If)
def _if(op: Any, blobs: dict[str, Any], wanted: Sequence[str]) -> Any:
    then, otherwise = (functools.partial(translate, graph, blobs, wanted) for graph in op._graphs)
    return cond(blobs[op.site.inputs[0]], then, otherwise)


@rule(control_flow.While)
def _while(op: Any, blobs: dict[str, Any], wanted: Sequence[str]) -> Any:
    (test, body), condition = op._graphs, op.site.inputs[0]
    read = {condition, *wanted, *test.inputs, *body.inputs}
    carried = [name for name in {**test.written, **body.written} if name in read]

    def after(graph: Any, before: dict[str, Any]) -> dict[str, Any]:
        return before | dict(zip(carried, translate(graph, before, carried), strict=True))

    def step(_: Operand, *states: Any) -> list[Any]:
        later = after(test, after(body, blobs | dict(zip(carried, states, strict=True))))
        return [later[name] for name in (condition, *carried)]

    blobs = after(test, blobs)
    last = blobs | dict(zip(carried, loop(None, blobs[condition], [blobs[n] for n in carried], step), strict=True))
    return [last[name] for name in wanted]


@rule(tensor_arrays.CreateArray)
def _create_array(op: Any) -> Any:
    return TensorSequence()


def _length(array: TensorSequence) -> Operand:
    if array.items is not None:
        return symbol(len(array.items))
    return Symbol(emit("SequenceLength", [array.as_value()], {}, [Type(np.dtype(np.int64), ())])[0])


def _position(index: Operand) -> Any:
    return index.reshape(()).astype(np.int64).value


def _inserted(array: TensorSequence, x: Operand, *index: Operand) -> TensorSequence:
    if array.items is not None and not index:
        return TensorSequence((*array.items, x))
    type = joined(array.type, x.value.type._replace(is_sequence=True))
    inputs = [array.as_value(x.dtype), x.value, *map(_position, index)]
    return TensorSequence(None, emit("SequenceInsert", inputs, {}, [type])[0])


@rule(tensor_arrays.ArrayInsert)
def _insert(op: Any, array: TensorSequence, x: Operand, *index: Operand) -> TensorSequence:
    return _inserted(array, x, *index)


@rule(tensor_arrays.ArrayErase)
def _erased(op: Any, array: TensorSequence, index: Operand) -> TensorSequence:
    return TensorSequence(None, emit("SequenceErase", [array.as_value(), _position(index)], {}, [array.type])[0])


@rule(tensor_arrays.ArrayWrite)
def _write(op: Any, array: TensorSequence, x: Operand, index: Operand = None) -> Any:
    if index is None or index.reshape(()).value is _length(array).value:
        return _inserted(array, x)
    if array.items is not None and index.constant is not None:
        items = [*array.items, *[x] * (index.item() + 1 - len(array.items))]
        items[index.item()] = x
        return TensorSequence(tuple(items))
    # Copies of X fill any gap, which nothing may read, and then one of the elements is replaced.
    index = index.reshape(()).astype(np.int64)
    (grown,) = loop(np.maximum(index + 1 - _length(array), 0), None, [array], lambda _, so_far: [_inserted(so_far, x)])
    index = np.where(index < 0, index + _length(grown), index)
    return _erased(op, _inserted(grown, x, index), index + 1)


@rule(tensor_arrays.ArrayRead)
def _read(op: Any, array: TensorSequence, index: Operand) -> Any:
    if array.items and index.constant is not None:
        return array.items[index.item()]
    if array.type.dtype is None:
        raise Untraceable("it reads an array before anything is written to it")
    return Symbol(emit("SequenceAt", [array.as_value(), _position(index)], {}, [Type(*array.type[:2])])[0])


@rule(tensor_arrays.ArrayLength)
def _array_length(op: Any, array: TensorSequence) -> Any:
    return _length(array)


@rule(tensor_arrays.ArraySlice)
def _slice_array(op: Any, array: TensorSequence, *bounds: Operand) -> Any:
    start, stop, *_ = *(bound.item() for bound in bounds), None, None
    if not bounds and op.step == 1 or array.type.dtype is None:
        return array
    if array.items is not None and is_static(start, stop):
        return TensorSequence(array.items[start : stop : op.step])
    picked = arange(_length(array).item())[start : stop : op.step]
    return loop(picked.size, None, [TensorSequence()], lambda at, y: [_inserted(y, _read(op, array, picked[at]))])


@rule(tensor_arrays.ArrayConcat)
def _concat_array(op: Any, array: TensorSequence) -> Any:
    if array.items:
        y = (stack if op.add_axis else concatenate)(array.items, op.axis)
    else:
        y = Symbol(emit("ConcatFromSequence", [array.as_value()], {"axis": op.axis, "new_axis": int(op.add_axis)})[0])
    count = _length(array).item()
    if op.add_axis or len(op.site.outputs) == 1:
        return y, full(count, 1)
    return y, *loop(count, None, [], lambda at: [symbol(_read(op, array, at).shape[op.axis])])


@rule(printing.Print, control_flow.Assert)
def _no_effect(op: Any, *inputs: Any) -> Any:
    """These give no output, so they are dropped with whatever else the model's outputs do not need."""
    return ()
