"""Kernel selection on a GPU: replaces operators by their tuned kernels, with fused epilogues.

An operator is asked for one through `tuned(KernelRequest)`. This rewrite also propagates memory formats, so that
values stay channels-last or in a 16-bit storage type from one tuned kernel to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.compile.rewrites.epilogues import EpilogueMatch, Terms, find_epilogues, scale_and_shift
from blobflow.runtime.compile.rewrites.fallback import Fallback, prepared_or_plain
from blobflow.runtime.devices import Device, get_device
from blobflow.runtime.devices.storage import Storage, converted
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.symbolic import has_symbols
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.tuning import (
    PLAIN,
    Declined,
    Kernel,
    KernelRequest,
    MemoryFormat,
    in_net_order,
    memory_shape,
    precision_on,
)


def use_kernels(block: Block) -> None:
    matches = {} if "epilogues" in block.without else find_epilogues(block)
    # A fused call runs where its epilogue ends, since the residual may not exist before that.
    ending_at = {match.calls[-1]: head for head, match in matches.items() if match.calls}
    delayed = {call for head, match in matches.items() if match.calls for call in (head, *match.calls)}
    selector = _KernelSelector(block)
    for call in block.calls:
        if call in ending_at:
            head = ending_at[call]
            if not selector.add_tuned(head, matches[head]):
                for part in (head, *matches[head].calls):
                    selector.add(part)
        elif call not in delayed:
            selector.add(call)
    block.calls = selector.calls


class _KernelSelector:
    """Builds the block's new list of calls, in order, and tracks the memory format of each value."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._narrow: dict[int, int] = {}  # for a float32 value of the net, the 16-bit one that a kernel wrote
        self._needed = {*block.live_out, *block.consumers()}
        self._invariant = block.from_invariants()
        self.calls: list[Call] = []

    def add(self, call: Call) -> None:
        block = self._block
        if call.kernel:  # of a subgraph
            return self._append(replace(call, inputs=self._as_taken(call.kernel, call.inputs)), call.kernel)
        if call.placement and call.device != "cpu" and block.is_dense(call) and self.add_tuned(call, EpilogueMatch()):
            return
        self.calls.append(call)
        # A plain operator's result keeps its input's memory format if it is elementwise or a view.
        if call.device != "cpu" and call.outputs and (call.elementwise or not call.allocates) and block.is_dense(call):
            shape = block.spec(call.outputs[0]).shape
            if any(block.formats.get(v, PLAIN).channels_last and block.spec(v).shape == shape for v in call.inputs):
                block.formats[call.outputs[0]] = MemoryFormat(channels_last=True)

    def add_tuned(self, call: Call, match: EpilogueMatch) -> bool:
        """Adds a call of the operator's tuned kernel with `match` fused in. Returns False if it offers none."""
        block, device = self._block, get_device(call.device)
        specs = [block.spec(value) for value in call.inputs]
        outputs = match.calls[-1].outputs if match.calls else call.outputs
        if len(outputs) > 1 and call.node.output_ports[-1].host and outputs[-1] not in self._needed:
            outputs = outputs[:-1]  # an unread output of sizes, which Caffe2's nets must name
        formats = [block.formats.get(self._narrow.get(value, value), PLAIN) for value in call.inputs]
        invariant = [i for i, value in enumerate(call.inputs) if value in self._invariant]
        precision = precision_on(device, block.precision)
        request = KernelRequest(
            specs, list(map(block.spec, outputs)), formats, device, precision, block.hot, match.epilogue, invariant
        )
        channels_last = "channels_last" not in block.without
        kernel, choice = block.choose(
            partial(_kernel_for, call.node.op, request, match=match, channels_last=channels_last)
        )
        if kernel is None:
            return False

        inputs = [value for i, value in enumerate(self._as_taken(kernel, call.inputs)) if i not in kernel.weights]
        if prepares := bool(kernel.weights or match.epilogue.affine):
            inputs.append(self._add_preparation(call, request, kernel, match))
        if match.residual is not None:
            inputs.append(
                self._narrow.get(match.residual, match.residual) if kernel.takes.is_narrow else match.residual
            )
        merged, residual = tuple(part.node for part in match.calls), match.residual is not None
        tuned = Call(call.node, tuple(inputs), outputs, call.device, kernel=kernel, merged=merged, choice=choice)
        self._append(replace(tuned, prepared=prepares, residual=residual), kernel)
        return True

    def _as_taken(self, kernel: Kernel, inputs: Sequence[int]) -> tuple[int, ...]:
        """Returns the inputs, with their 16-bit forms where an earlier kernel wrote one and this kernel reads it."""
        narrow = self._narrow if kernel.takes.is_narrow or kernel.widens else {}
        return tuple(narrow.get(value, value) if kernel.is_formatted(i) else value for i, value in enumerate(inputs))

    def _append(self, call: Call, kernel: Kernel) -> None:
        """Adds a kernel's call and records the formats of its outputs. A call after it widens each 16-bit one."""
        block, gives, outputs = self._block, kernel.gives, call.outputs
        if gives.is_narrow:
            call.outputs = tuple(block.new_value(block.spec(v).but(dtype=gives.storage.dtype)) for v in outputs)
        self.calls.append(call)
        for i, (value, real) in enumerate(zip(outputs, call.outputs, strict=True)):
            is_moved = gives.channels_last and len(block.spec(value).shape) > 2 and i not in kernel.plain_outputs
            block.formats[value], block.formats[real] = MemoryFormat(is_moved), MemoryFormat(is_moved, gives.storage)
            if real != value:  # the conversion is dropped later if all consumers take the 16-bit form
                self._narrow[value] = real
                widen = partial(_widened, get_device(call.device), block.formats[value])
                self.calls.append(Call(call.node, (real,), (value,), call.device, function=widen))

    def _add_preparation(self, call: Call, request: KernelRequest, kernel: Kernel, match: EpilogueMatch) -> int:
        """Adds the cacheable call that prepares (packs and scales) the weights, and returns its output."""
        block, op = self._block, call.node.op
        inputs = (*(call.inputs[i] for i in kernel.weights), *match.parameters)
        function: Callable[..., Any] | None = _preparation(op, request, kernel, match)
        choice = None
        if block.is_symbolic and any(has_symbols(block.spec(value).shape) for value in inputs):  # they are data
            function, choice = block.choose(partial(_preparation_for, op, request, match=match))
        # The key holds the node's index, since a part of a decomposed operator is a new Node in every segment.
        key = call.node.index, type(kernel), kernel.prepared_as, call.device, match.terms, _channels(op, request, match)
        value = block.new_value(None)
        self.calls.append(Call(call.node, inputs, (value,), call.device, function=function, key=key, choice=choice))
        return value


def _kernel_for(
    op: Operator, request: KernelRequest, match: EpilogueMatch, channels_last: bool = True
) -> Kernel | None:
    """Returns the operator's tuned kernel, which is wrapped in a `Fallback` if parameters are folded into it."""
    op = op.placed(device=request.device, specs=tuple(request.inputs))
    kernel = op.tuned(request)
    if kernel is None or (kernel.gives.channels_last and not channels_last):
        return None
    return Fallback(op, request, kernel, match).kernel() if match.parameters else kernel


def _channels(op: Operator, request: KernelRequest, match: EpilogueMatch) -> Spec | None:
    """Returns the spec of the epilogue's scale and shift, if it has them."""
    output = request.outputs[0]
    return Spec((output.shape[op.channel_of(output)],), output.dtype) if match.terms else None


def _preparation(op: Operator, request: KernelRequest, kernel: Kernel, match: EpilogueMatch) -> Callable[..., Any]:
    """Returns the function of the call that prepares the kernel's weights."""
    prepare = partial(_prepared, kernel, match.terms, _channels(op, request, match), request.device)
    guarded = partial(prepared_or_plain, request.device, prepare) if match.parameters else prepare
    return lambda *weights: (guarded(*weights),)


def _preparation_for(op: Operator, request: KernelRequest, match: EpilogueMatch) -> Callable[..., Any] | None:
    kernel = _kernel_for(op, request, match)
    return _preparation(op, request, kernel, match) if kernel else None


def _widened(device: Device, memory_format: MemoryFormat, narrow: Array) -> tuple[Array]:
    in_memory_order = narrow.transpose(memory_shape(range(narrow.ndim), memory_format))
    return (in_net_order(converted(device, in_memory_order, Storage.FLOAT32), memory_format),)


def _prepared(kernel: Kernel, terms: Terms, channels: Spec | None, device: Device, *inputs: Array) -> tuple[Any, ...]:
    """Calls `kernel.prepare` with the epilogue's affine terms reduced to one scale and one shift per channel."""
    weights, parameters = inputs[: len(kernel.weights)], inputs[len(kernel.weights) :]
    if channels is None:
        return kernel.prepare(weights, None, None)
    scale, shift, foldable = scale_and_shift(terms, parameters, device.xp.zeros(channels.shape, channels.dtype))
    if parameters and not foldable:  # constant terms were checked when the epilogue was matched
        raise Declined
    return kernel.prepare(weights, scale, shift)
