"""Puts tuned kernels in the place of operators, and keeps values channels-last or in half precision between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.compile.rewrites.epilogues import EpilogueMatch, Terms, find_tails, scale_and_shift
from blobflow.runtime.compile.rewrites.fallback import Fallback
from blobflow.runtime.devices import Device, get_device
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator, overrides
from blobflow.runtime.op.tuning import PLAIN, Declined, Kernel, KernelRequest, MemoryFormat


def use_kernels(block: Block) -> None:
    tails = {} if "epilogues" in block.without else find_tails(block)
    # An operator and its tail run where the tail ends, since its residual exists only by then.
    ending_at = {tail.calls[-1]: head for head, tail in tails.items() if tail.calls}
    delayed = {call for head, tail in tails.items() if tail.calls for call in (head, *tail.calls)}
    chooser = _Chooser(block)
    for call in block.calls:
        if call in ending_at:
            head = ending_at[call]
            if not chooser.add_tuned(head, tails[head]):
                for part in (head, *tails[head].calls):
                    chooser.add(part)
        elif call not in delayed:
            chooser.add(call)
    block.calls = chooser.calls


class _Chooser:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._halves: dict[int, int] = {}  # the value that a kernel really wrote, by the one that the net sees
        self._needed = {*block.live_out, *block.readers()}
        self.calls: list[Call] = []

    def add(self, call: Call) -> None:
        block = self._block
        if (
            call.placement
            and overrides(call.node.op, Operator.tuned)
            and block.is_dense(call)
            and self.add_tuned(call, EpilogueMatch())
        ):
            return
        self.calls.append(call)
        # Its result will lie in memory as its input does, if it is elementwise or passes the input on.
        if call.outputs and (call.elementwise or not call.allocates) and block.is_dense(call):
            shape = block.spec(call.outputs[0]).shape
            if any(block.forms.get(v, PLAIN).channels_last and block.spec(v).shape == shape for v in call.inputs):
                block.forms[call.outputs[0]] = MemoryFormat(channels_last=True)

    def add_tuned(self, call: Call, tail: EpilogueMatch) -> bool:
        block, device = self._block, get_device(call.device)
        specs = [block.spec(value) for value in call.inputs]
        outputs = tail.calls[-1].outputs if tail.calls else call.outputs
        if len(outputs) > 1 and call.node.output_ports[-1].host and outputs[-1] not in self._needed:
            outputs = outputs[:-1]  # sizes, which Caffe2's nets must name and seldom read
        forms = [block.forms.get(self._halves.get(value, value), PLAIN) for value in call.inputs]
        request = KernelRequest(
            specs, list(map(block.spec, outputs)), forms, device, block.precision, block.hot, tail.epilogue
        )
        op = call.node.op.placed(device=device, specs=tuple(specs))
        kernel: Kernel | None = op.tuned(request)
        if kernel is None or ("channels_last" in block.without and kernel.gives.channels_last):
            return False

        takes_half = kernel.takes.half

        def as_taken(value: int, formed: bool) -> int:
            return self._halves.get(value, value) if formed and takes_half else value

        inputs = [
            as_taken(value, kernel.formed is None or i in kernel.formed)
            for i, value in enumerate(call.inputs)
            if i not in kernel.weights
        ]
        if prepares := bool(kernel.weights or tail.epilogue.affine or kernel.may_decline):
            kernel, prepared = self._add_preparation(call, op, request, kernel, tail)
            inputs.append(prepared)
        if tail.residual is not None:
            inputs.append(as_taken(tail.residual, True))
        written = tuple(
            block.new_value(block.spec(v).but(dtype=np.float16)) if kernel.gives.half else v for v in outputs
        )
        merged = tuple(part.node for part in tail.calls)
        self.calls.append(
            Call(
                call.node,
                tuple(inputs),
                written,
                call.device,
                kernel=kernel,
                prepared=prepares,
                residual=tail.residual is not None,
                merged=merged,
            )
        )
        plain = kernel.plain_outputs
        for i, (value, real) in enumerate(zip(outputs, written, strict=True)):
            form = (
                kernel.gives
                if len(block.spec(value).shape) > 2 and i not in plain
                else MemoryFormat(half=kernel.gives.half)
            )
            block.forms[value], block.forms[real] = MemoryFormat(form.channels_last), form
            if real != value:  # dropped later, if only kernels that take halves read the value
                self._halves[value] = real
                self.calls.append(Call(call.node, (real,), (value,), call.device, function=_widened))
        return True

    def _add_preparation(
        self, call: Call, op: Operator, request: KernelRequest, kernel: Kernel, tail: EpilogueMatch
    ) -> tuple[Kernel, int]:
        """Adds the call that prepares the weights. Returns the kernel that takes its result, and that value."""
        block = self._block
        inputs = (*(call.inputs[i] for i in kernel.weights), *tail.parameters)
        output = block.spec(call.outputs[0])
        channels = Spec((output.shape[call.node.op.channel_of(output)],), output.dtype) if tail.terms else None
        prepare: Callable[..., tuple[Any, ...]] = partial(_prepared, kernel, tail.terms, channels, request.device)
        # By its index, since a part of a decomposed operator is a new node in every segment.
        key = call.node.index, type(kernel), kernel.prepared_as, kernel.may_decline, call.device, tail.terms, channels
        if kernel.may_decline or tail.parameters:
            fallback = Fallback(op, request, kernel, tail, prepare)
            kernel, prepare = fallback.kernel(), fallback.prepare
        value = block.new_value(None)
        self.calls.append(
            Call(call.node, inputs, (value,), call.device, function=lambda *weights: (prepare(*weights),), key=key)
        )
        return kernel, value


def _widened(half: Array) -> tuple[Array]:
    return (half.astype(np.float32),)


def _prepared(kernel: Kernel, terms: Terms, channels: Spec | None, device: Device, *inputs: Array) -> tuple[Any, ...]:
    weights, parameters = inputs[: len(kernel.weights)], inputs[len(kernel.weights) :]
    if channels is None:
        return kernel.prepare(weights, None, None)
    scale, shift, foldable = scale_and_shift(terms, parameters, device.xp.zeros(channels.shape, channels.dtype))
    if parameters and not foldable:  # numbers alone were checked when the tail was found
        raise Declined
    return kernel.prepare(weights, scale, shift)
