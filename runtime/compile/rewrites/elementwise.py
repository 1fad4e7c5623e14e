"""Elementwise fusion on a GPU: compiles a group of consecutive elementwise operators into one CUDA kernel.

The kernel is generated from the operators' traced expressions. It views the data as a matrix, so that a broadcast
operand is a few repeating rows or a single column.

A group of exact primitives gives the operators' own bits, so it is compiled only once the block is hot. A group with
exp, log or tanh may round differently, so it is compiled from the first run, and a resumed job gives the same bits.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Device, Gpu, get_device
from blobflow.runtime.ir.formula import Formula, InexactTracer, Term, Untraceable
from blobflow.runtime.ir.spec import altered
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, KernelRecipe, MemoryFormat, memory_shape

_MAX_STEPS = 48


class FusedElementwise(Kernel):
    """Runs a formula on its first input, which has the outputs' shape. Operands are constants or further inputs."""

    def __init__(self, formula: Formula, operands: Sequence[Any], columns: int, device: Device) -> None:
        assert isinstance(device, Gpu)
        self._launch, self._columns = device.fuse(formula), columns
        # For each operand: (position among the inputs, shape as a matrix), or a constant on the device.
        self._operands: list[Any] = [
            item if isinstance(item, tuple) else device.upload(item.reshape(1, 1)) for item in operands
        ]

    def recipe(self) -> KernelRecipe:
        """Returns the recipe of this kernel for other shapes, which share its compiled code and its constants."""
        return partial(self._resized, self._operands, self._columns)

    def _resized(self, operands: Sequence[Any], columns: int) -> Kernel:
        return altered(self, _operands=operands, _columns=columns)

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        operands = [inputs[item[0]].reshape(item[1]) if type(item) is tuple else item for item in self._operands]
        self._launch(inputs[0], operands, [output.reshape(-1, self._columns) for output in outputs])


def fuse_elementwise(block: Block) -> None:
    alone = {
        call: traced[0] for call in block.calls if _fusable(block, call) and (traced := _trace_group(block, [call]))
    }
    if not block.hot and all(tracer.is_exact for tracer in alone.values()):
        return
    consumers = block.consumers()
    calls: list[Call] = []
    group: list[Call] = []
    made: set[int] = set()

    def end_group() -> None:
        fused = _fused(block, group, consumers) if group else None
        calls.extend([fused] if fused else group)
        group.clear()
        made.clear()

    for call in block.calls:
        if call in alone:
            joins = group and not made.isdisjoint(call.inputs) and call.device == group[0].device
            if not (joins and _trace_group(block, [*group, call])):
                end_group()
            group.append(call)
            made.update(call.outputs)
        else:
            # A pure call that is independent of the group, such as work on the next operator's parameters, moves ahead
            # of it and does not end it.
            if not (call.pure and made.isdisjoint(call.inputs)):
                end_group()
            calls.append(call)
    end_group()
    block.calls = calls


def _fusable(block: Block, call: Call) -> bool:
    if not (call.elementwise and call.device != "cpu" and call.key is None and block.is_dense(call)):
        return False
    return all(block.spec(value).device == call.device for value in call.inputs)


def _trace_group(
    block: Block, group: Sequence[Call]
) -> tuple[InexactTracer, dict[int, Term], int, MemoryFormat, int] | None:
    """Traces a fusion group, or returns None if one kernel cannot compute it.

    Returns the tracer, each value's term, the full-size input that the kernel maps, the memory format, and the axis
    that splits the shape into the matrix's rows and columns.
    """
    shape: Any = block.spec(group[0].outputs[0]).shape
    whole = [value for value in group[0].inputs if block.spec(value).shape == shape]
    if not whole or any(block.spec(call.outputs[0]).shape != shape for call in group):
        return None
    main = max(whole, key=lambda value: block.formats.get(value, PLAIN).channels_last)
    memory_format = MemoryFormat(block.formats.get(main, PLAIN).channels_last)
    try:
        tracer = InexactTracer(block.spec(main).dtype)
        terms = {main: tracer.input}

        def term_for(value: int, aligned: tuple[int, ...]) -> Term:
            if value not in terms:
                return tracer.operand((value, aligned), block.spec(value).dtype)
            if aligned != shape:
                raise Untraceable
            return terms[value]

        for call in group:
            terms[call.outputs[0]] = block.trace(call, term_for)
    except Untraceable:
        return None
    given = [item for item in tracer.operands if isinstance(item, tuple)]
    # Only full-size inputs are converted to the group's memory format, so a broadcast input must be laid out alike in
    # both formats.
    if memory_format.channels_last and not all(
        block.spec(v).shape == shape or s[1] == 1 or math.prod(s[2:]) == 1 for v, s in given
    ):
        return None
    dims, shapes = memory_shape(shape, memory_format), [memory_shape(aligned, memory_format) for _, aligned in given]
    split = next((k for k in range(len(dims) + 1) if all(_is_matrix(s, dims, k) for s in shapes)), None)
    if split is None or len(tracer.steps) > _MAX_STEPS:
        return None
    return tracer, terms, main, memory_format, split


def _is_matrix(shape: tuple[int, ...], dims: tuple[int, ...], split: int) -> bool:
    """Whether broadcasting `shape` to `dims`, as a matrix split at `split`, only repeats rows or a single column."""
    first = next((axis for axis in range(split) if shape[axis] > 1), split)
    return shape[first:split] == dims[first:split] and (shape[split:] == dims[split:] or math.prod(shape[split:]) == 1)


def _fused(block: Block, group: Sequence[Call], consumers: dict[int, list[Call]]) -> Call | None:
    """Returns one call that computes the group, or None if fusing gains nothing."""
    found = _trace_group(block, group)
    assert found is not None
    tracer, terms, main, memory_format, split = found
    outputs, device = block.escaping(group, consumers), get_device(group[0].device)
    block.formats.update(dict.fromkeys(outputs, memory_format))  # hot or not, so that the later groups are the same
    if not outputs or (tracer.is_exact and not block.hot):
        return None
    shape: Any = block.spec(main).shape
    inputs, operands, by_column = [main], list[Any](), []
    for item in tracer.operands:
        if isinstance(item, tuple):
            dims = memory_shape(item[1], memory_format)
            item = len(inputs), (math.prod(dims[:split]), math.prod(dims[split:])), item[0]
            inputs.append(item[2])
        operands.append(item)
        by_column.append(isinstance(item, tuple) and item[1][1] > 1)
    formula = Formula(tuple(tracer.steps), tuple(by_column), tuple(terms[value].step for value in outputs))
    kernel = FusedElementwise(formula, operands, math.prod(memory_shape(shape, memory_format)[split:]), device)
    kernel.takes = kernel.gives = memory_format
    kernel.formatted_inputs = [i for i, value in enumerate(inputs) if block.spec(value).shape == shape]
    merged = tuple(call.node for call in group[1:])
    sized, choice = block.choose(kernel.recipe())
    return Call(
        group[0].node, tuple(inputs), tuple(outputs), group[0].device, kernel=sized, merged=merged, choice=choice
    )
