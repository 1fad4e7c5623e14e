"""The memory of buffer plans. A run borrows an arena, so threads never share one."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from blobflow.runtime.compile.rewrites.buffers import BufferPlan
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import in_net_order, memory_shape


class Arena:
    """It serves all of a program's segments, and grows to the largest."""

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

    def _view(self, offset: Any, spec: Any, form: Any) -> Array:
        flat = self._memory[offset : offset + math.prod(spec.shape) * spec.dtype.itemsize].view(spec.dtype)
        return in_net_order(flat.reshape(memory_shape(spec.shape, form)), form)
