"""The host: NumPy, and Numba for fused kernels."""

import contextlib
import functools
import hashlib
import sys
import types
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.runtime.devices.base import Device, FusedKernel
from blobflow.runtime.ir.formula import Formula
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_STREAMED_BYTES = 2 << 20


@dataclass(frozen=True)
class Scattered:
    """A fused kernel's input as the address of each record's values, which need not lie together."""

    starts: Array


class Cpu(Device):
    name = "cpu"
    xp = np

    def computing(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def upload(self, array: Array) -> Array:
        return array

    def download(self, array: Array) -> Array:
        return array

    def hand_out(self, array: Array) -> Array:
        return array

    def fuse(self, formula: Formula) -> FusedKernel:
        kernel = compiled(python_source(formula))

        def launch(x: Array | Scattered, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
            if len(outputs[0]):
                scattered = isinstance(x, Scattered)  # a reader's batch, which nobody is about to read
                starts = x.starts if isinstance(x, Scattered) else np.array([x.ctypes.data])
                kernel(starts, scattered and outputs[0].nbytes >= _STREAMED_BYTES, *operands, *outputs)

        return launch


# Reading a record from memory takes as long as writing its results, so the loop overlaps the two: before each
# short run of columns, it asks for the same run of a later record. Results too large to stay in the cache
# are streamed past it, which halves the traffic to memory.
_SOURCE = """\
import numpy as np
from blobflow.runtime.jit.decorators import jit
from blobflow.runtime.jit.memory_kernels import array_at, copy_past_cache, fence, prefetch, scratch

@jit
def fused(starts, streams, {parameters}):
    rows, columns = len(y0) // len(starts), y0.shape[1]
    is_long = rows * columns * {itemsize} > 16384
    {set_up}
    for record in range(len(starts)):
        start = starts[record]
        ahead = start + 8192 if is_long else starts[min(record + 2, len(starts) - 1)]
        for row in range(record * rows, (record + 1) * rows):
            {for_row}
            for first in range(0, columns, 256):
                stop = min(first + 256, columns)
                x = array_at(start, stop - first, {dtype})
                prefetch(ahead, len(x) * {itemsize})
                start, ahead = start + len(x) * {itemsize}, ahead + len(x) * {itemsize}
                {for_run}
                for i in range(len(x)):
                    {for_element}
                if streams:
                    {after_run}
    fence()
"""


def _types(formula: Formula) -> list[str]:
    return [f"np.{step.dtype.name.replace('bool', 'bool_')}" for step in formula.steps]


def statements(formula: Formula) -> list[str]:
    """They compute step n as `vn`, from the input `x[i]` and operand k as `pk_run[i]` or the number `pk_row`."""
    lines = []
    for i, (step, kind) in enumerate(zip(formula.steps, _types(formula), strict=True)):
        if step.name == "input":
            text = "x[i]"
        elif step.name == "operand":
            (k,) = step.arguments
            text = f"p{k}_run[i]" if formula.by_column[k] else f"p{k}_row"
        elif step.name == "cast" and step.dtype.kind == "i" and formula.steps[step.arguments[0]].dtype.kind == "f":
            text = _truncated(f"v{step.arguments[0]}", formula.steps[step.arguments[0]].dtype, step.dtype)
        else:
            template = "np.uint64(v{})" if step.wraps else "v{}"
            text = step.primitive.python.format(*map(template.format, step.arguments))
        lines.append(f"v{i} = {kind}({text})")
    return lines


def _truncated(name: str, source: DType, target: DType) -> str:
    """A float as an integer. LLVM leaves one that does not fit undefined, so this spells out what NumPy gives here."""
    with np.errstate(invalid="ignore"):
        high, low, nan = (f"np.{target}({n})" for n in np.array([np.inf, -np.inf, np.nan], source).astype(target))
    fits = f"abs({name}) < np.{source}({2.0 ** (8 * target.itemsize - 1)})"
    return f"np.{target}({name}) if {fits} else {high} if {name} > 0 else {low} if {name} < 0 else {nan}"


def python_source(formula: Formula) -> str:
    """The formula as a Numba loop. Only our own templates and numbers enter it, never a net's text."""
    types, for_element = _types(formula), statements(formula)
    parameters, set_up, for_row, for_run, after_run = [], [], ["pass"], [], []
    for k, varies in enumerate(formula.by_column):
        parameters.append(f"p{k}")
        for_row.append(f"p{k}_row = p{k}[row % len(p{k}){'' if varies else ', 0'}]")
        for_run += [f"p{k}_run = p{k}_row[first:stop]"] * varies
    for k, output in enumerate(formula.outputs):
        parameters.append(f"y{k}")
        set_up.append(f"y{k}_scratch = scratch()")
        for_run.append(f"y{k}_at = np.int64(y{k}.ctypes.data) + (row * columns + first) * y{k}.itemsize")
        for_run.append(f"y{k}_run = array_at(y{k}_scratch if streams else y{k}_at, len(x), {types[output]})")
        after_run.append(f"copy_past_cache(y{k}_at, y{k}_scratch, len(x) * y{k}.itemsize)")
        for_element.append(f"y{k}_run[i] = v{output}")
    return _SOURCE.format(
        parameters=", ".join(parameters),
        dtype=types[0],
        itemsize=formula.steps[0].dtype.itemsize,
        set_up="; ".join(set_up),
        after_run="; ".join(after_run),
        for_row="; ".join(for_row),
        for_run="; ".join(for_run),
        for_element="; ".join(for_element),
    )


@functools.lru_cache(maxsize=256)
def compiled(source: str) -> Any:
    """The function `fused` of a module with this text. The kernel cache knows the module by its name alone."""
    name = f"blobflow_fused_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return module.fused
