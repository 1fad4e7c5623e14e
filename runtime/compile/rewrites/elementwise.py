"""Fuses runs of elementwise operators into one kernel, made of their expressions. No bit of a result changes."""

import math
from collections.abc import Sequence
from typing import Any

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import CPU, Device, get_device
from blobflow.runtime.ir.formula import Formula, Term, Tracer, Untraceable
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import PLAIN, Kernel, MemoryFormat, memory_shape

WORTH_COMPILING = 1 << 14  # elements, on the CPU
_MOST_STEPS = 48
_LEAST_COLUMNS = 8
_PASSES = {"input": 0, "operand": 0, "maximum": 2, "minimum": 2, "where": 2}  # NumPy is slow at those last three


class FusedElementwise(Kernel):
    """Its first input has the outputs' shape. Each of the formula's operands is a number or a further input."""

    def __init__(self, formula: Formula, operands: Sequence[Any], columns: int, device: Device) -> None:
        self._launch, self._columns = device.fuse(formula), columns
        # An input's position and its shape as a matrix, or a number on the device.
        self._operands: list[Any] = [
            item if isinstance(item, tuple) else device.upload(item.reshape(1, 1)) for item in operands
        ]

    def run(self, inputs: Sequence[Any], prepared: Any, residual: Any, outputs: Sequence[Array]) -> None:
        operands = [inputs[item[0]].reshape(item[1]) if type(item) is tuple else item for item in self._operands]
        self._launch(inputs[0], operands, [output.reshape(-1, self._columns) for output in outputs])


def fuse_elementwise(block: Block) -> None:
    if not block.hot:
        return
    readers = block.readers()
    calls: list[Call] = []
    run: list[Call] = []
    made: set[int] = set()

    def end_run() -> None:
        fused = _fused(block, run, readers) if run else None
        calls.extend([fused] if fused else run)
        run.clear()
        made.clear()

    for call in block.calls:
        if _fusable(block, call) and _fused_form(block, [call]):
            joins = run and not made.isdisjoint(call.inputs) and call.device == run[0].device
            if not (joins and _fused_form(block, [*run, call])):
                end_run()
            run.append(call)
            made.update(call.outputs)
        else:
            # A call that needs nothing of the run, such as work on the next operator's parameters, goes before it.
            if not (call.pure and made.isdisjoint(call.inputs)):
                end_run()
            calls.append(call)
    end_run()
    block.calls = calls


def _fusable(block: Block, call: Call) -> bool:
    if not (call.elementwise and call.key is None and block.is_dense(call)):
        return False
    shape: Any = block.spec(call.outputs[0]).shape
    on_device = all(block.spec(value).device == call.device for value in call.inputs)
    return on_device and (call.device != "cpu" or math.prod(shape) >= WORTH_COMPILING)


def _fused_form(block: Block, run: Sequence[Call]) -> tuple[Tracer, dict[int, Term], int, MemoryFormat, int] | None:
    """The traced run, each value's term, its main input, its form, and the axis where its columns start."""
    shape: Any = block.spec(run[0].outputs[0]).shape
    whole = [value for value in run[0].inputs if block.spec(value).shape == shape]
    if not whole or any(block.spec(call.outputs[0]).shape != shape for call in run):
        return None
    main = max(whole, key=lambda value: block.forms.get(value, PLAIN).channels_last)
    form = MemoryFormat(block.forms.get(main, PLAIN).channels_last)
    try:
        tracer = Tracer(block.spec(main).dtype)
        terms = {main: tracer.input}

        def term_for(value: int, aligned: tuple[int, ...]) -> Term:
            if value not in terms:
                return tracer.operand((value, aligned), block.spec(value).dtype)
            if aligned != shape:
                raise Untraceable
            return terms[value]

        for call in run:
            terms[call.outputs[0]] = block.trace(call, term_for)
    except Untraceable:
        return None
    given = [item for item in tracer.operands if isinstance(item, tuple)]
    # Only an input of the full shape is put in the run's form. Any other must lie the same way in both.
    if form.channels_last and not all(
        block.spec(v).shape == shape or s[1] == 1 or math.prod(s[2:]) == 1 for v, s in given
    ):
        return None
    dims, shapes = memory_shape(shape, form), [memory_shape(aligned, form) for _, aligned in given]
    split = next((k for k in range(len(dims) + 1) if all(_is_matrix(s, dims, k) for s in shapes)), None)
    if split is None or len(tracer.steps) > _MOST_STEPS:
        return None
    if run[0].device == "cpu" and math.prod(dims[split:]) < _LEAST_COLUMNS:
        return None
    return tracer, terms, main, form, split


def _is_matrix(shape: tuple[int, ...], dims: tuple[int, ...], split: int) -> bool:
    """Whether broadcasting the shape is the same as repeating its rows, and perhaps its only column."""
    first = next((axis for axis in range(split) if shape[axis] > 1), split)
    return shape[first:split] == dims[first:split] and (shape[split:] == dims[split:] or math.prod(shape[split:]) == 1)


def _fused(block: Block, run: Sequence[Call], readers: dict[int, list[Call]]) -> Call | None:
    found = _fused_form(block, run)
    assert found is not None
    tracer, terms, main, form, split = found
    inside, device = set(run), get_device(run[0].device)
    outputs = [
        v for call in run for v in call.outputs if v in block.live_out or not inside.issuperset(readers.get(v, ()))
    ]
    operations = sum(_PASSES.get(step.name, 1) for step in tracer.steps)
    if not outputs or (device is CPU and operations < 2):  # one ufunc is as fast as it gets
        return None
    shape: Any = block.spec(main).shape
    inputs, operands, by_column = [main], list[Any](), []
    for item in tracer.operands:
        if isinstance(item, tuple):
            dims = memory_shape(item[1], form)
            item = len(inputs), (math.prod(dims[:split]), math.prod(dims[split:])), item[0]
            inputs.append(item[2])
        operands.append(item)
        by_column.append(isinstance(item, tuple) and item[1][1] > 1)
    formula = Formula(tuple(tracer.steps), tuple(by_column), tuple(terms[value].step for value in outputs))
    kernel = FusedElementwise(formula, operands, math.prod(memory_shape(shape, form)[split:]), device)
    kernel.takes = kernel.gives = form
    kernel.formed = [i for i, value in enumerate(inputs) if block.spec(value).shape == shape]
    block.forms.update(dict.fromkeys(outputs, form))
    merged = tuple(call.node for call in run[1:])
    return Call(run[0].node, tuple(inputs), tuple(outputs), run[0].device, kernel=kernel, merged=merged)
