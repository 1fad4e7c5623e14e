"""Static memory planning: places the outputs of CPU kernels in one arena, reusing the space of dead values."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from blobflow.runtime.compile.rewrites.block import Block
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import MemoryFormat, in_net_order, memory_shape

_ALIGNMENT = 64


@dataclass(eq=False)
class BufferPlan:
    """An arena's size in bytes, and each planned value with its byte offset, spec and memory format."""

    size: int = 0
    places: list[tuple[int, int, Spec, MemoryFormat]] = field(default_factory=list)


def plan_buffers(block: Block) -> BufferPlan:
    plan = BufferPlan()
    if "buffers" in block.without:
        return plan
    last_use = _last_uses(block)
    free: list[tuple[int, int]] = []  # the free list: sorted (offset, size), with neighbours coalesced
    ending = defaultdict(list)
    for position, call in enumerate(block.calls):
        for value in call.outputs if call.kernel and call.device == "cpu" and call.key is None else ():
            if (end := last_use.get(value, position)) < len(block.calls):
                spec: Any = block.spec(value)
                size = -(-math.prod(spec.shape) * spec.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
                offset = _take(free, size, plan)
                plan.places.append((value, offset, spec, block.formats[value]))
                ending[end].append((offset, size))
        for gap in ending.pop(position, ()):
            _release(free, *gap)
    return plan


def _last_uses(block: Block) -> dict[int, int]:
    """Returns the position of the last call that reads each value or a view of it.

    A value that may outlive the segment gets `len(block.calls)`.
    """
    beyond = len(block.calls)
    last = {value: beyond for call in block.calls for value in call.outputs if value in block.live_out}
    for position, call in reversed(list(enumerate(block.calls))):
        end = position
        if not call.allocates:  # its outputs may be views of its inputs, and an impure call may keep an input
            end = max([position, *(last.get(value, position) for value in call.outputs)]) if call.pure else beyond
        for value in call.inputs:
            last[value] = max(last.get(value, end), end)
    return last


def _take(free: list[tuple[int, int]], size: int, plan: BufferPlan) -> int:
    """Allocates `size` bytes from the best-fitting gap, or else grows the arena. Returns the offset."""
    fitting = [(room, i) for i, (_, room) in enumerate(free) if room >= size]
    if fitting:
        room, i = min(fitting)
        offset = free[i][0]
        free[i : i + 1] = [(offset + size, room - size)] * (room > size)
        return offset
    offset = free.pop()[0] if free and sum(free[-1]) == plan.size else plan.size
    plan.size = offset + size
    return offset


def _release(free: list[tuple[int, int]], offset: int, size: int) -> None:
    i = bisect.bisect(free, (offset, size))
    if i < len(free) and free[i][0] == offset + size:
        size += free.pop(i)[1]
    if i and sum(free[i - 1]) == offset:
        free[i - 1] = free[i - 1][0], free[i - 1][1] + size
    else:
        free.insert(i, (offset, size))


class Arena:
    """The memory behind buffer plans. One run uses it at a time; it grows to fit the program's largest segment."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._views: WeakKeyDictionary[BufferPlan, list[tuple[int, Array]]] = WeakKeyDictionary()

    def views(self, plan: BufferPlan) -> list[tuple[int, Array]]:
        views = self._views.get(plan)
        if views is None:
            if plan.size > len(self._memory):
                self._views.clear()
                raw = np.empty(plan.size + 64, np.uint8)
                self._memory = raw[-raw.ctypes.data % 64 :][: plan.size]
            views = self._views[plan] = [(value, self._view(*place)) for value, *place in plan.places]
        return views

    def _view(self, offset: Any, spec: Any, memory_format: Any) -> Array:
        flat = self._memory[offset : offset + math.prod(spec.shape) * spec.dtype.itemsize].view(spec.dtype)
        return in_net_order(flat.reshape(memory_shape(spec.shape, memory_format)), memory_format)
