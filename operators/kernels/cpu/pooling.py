"""Pooling and its gradient."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from blobflow.operators.kernels.cpu.convolution import FEW_CHANNELS, interleaved, padded, phases
from blobflow.operators.kernels.cpu.sliding import slide
from blobflow.operators.nn.windows.pool import pool, unpool
from blobflow.operators.nn.windows.window import Window
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.native.tracing import Tensor, implements

_MAX_TERMS = 64


@implements(pool)
def _pool(xp: Any, x: Tensor, axes: tuple[int, ...], window: Window, combine: np.ufunc, neutral: float) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis not in axes]
    is_image = len(others) == 2 and len(axes) <= 2 and x.dtype == np.float32
    if is_image and (x.shape[others[1]] >= FEW_CHANNELS or math.prod(window.kernel) > _MAX_TERMS // 4):
        order = [0, *axes, others[1]]
        pooled: Tensor = slide(x.transpose(order), window, combine.__name__, neutral).transpose(np.argsort(order))
        return pooled
    # With few channels, or along them as in LRN, a loop nest reduces a view of the windows.
    x = padded(x, axes, window.before, window.after, neutral)
    view = [(axis, size, 1) for axis, size in enumerate(x.shape)]
    for axis, count, stride in zip(axes, window.output, window.strides, strict=True):
        view[axis] = axis, count, stride
    cells = x.windows([*zip(axes, window.kernel, window.dilations, strict=True), *view])
    if math.prod(window.kernel) > _MAX_TERMS // 4:
        return (cells.sum if combine is np.add else cells.max)(tuple(range(len(axes))))
    return functools.reduce(combine, (cells[tap] for tap in itertools.product(*map(range, window.kernel))))


@implements(unpool)
def _unpool(
    xp: Any, x: Tensor, y: Tensor, dy: Tensor, axes: tuple[int, ...], window: Window, passed: Callable[..., Tensor]
) -> Tensor:
    """Each cell gathers from the windows that cover it. Those outside the output have a gradient of 0."""
    every = list(phases(window))
    shifts = [[(shift, p.cells) for p in along for shift in p.shifts] for along in zip(*every, strict=True)]
    if not all(shifts) or any(math.prod(len(p.taps) for p in phase) > _MAX_TERMS for phase in every):
        raise Untraceable
    before = [max(0, *(-shift for shift, _ in along)) for along in shifts]
    after = [
        max(shift + count for shift, count in along) - size for along, size in zip(shifts, window.output, strict=True)
    ]
    y, dy = (padded(tensor, axes, before, after) for tensor in (y, dy))
    parts, outer = [], (slice(None),) * axes[0]
    for phase in every:
        cells = x[*outer, *(slice(p.first, None, stride) for p, stride in zip(phase, window.strides, strict=True))]
        terms = []
        for chosen in itertools.product(*(p.shifts[::-1] for p in phase)):
            starts = map(sum, zip(chosen, before, strict=True))
            windows = (*outer, *(slice(start, start + p.cells) for start, p in zip(starts, phase, strict=True)))
            terms.append(passed(cells, y[windows], dy[windows]))
        parts.append((phase, sum(terms, xp.zeros(cells.shape, dy.dtype))))
    return interleaved(window, axes, parts)
