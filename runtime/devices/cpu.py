"""The host: NumPy, and Numba for fused kernels."""

import contextlib
import functools
import hashlib
import sys
import types
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from blobflow.proto.errors import Error
from blobflow.proto.files import write_whole
from blobflow.runtime.cache import cache_path, make_parent
from blobflow.runtime.devices.base import Device, FusedKernel
from blobflow.runtime.formula import Formula
from blobflow.runtime.values import Array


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
        kernel = _compile(python_source(formula))

        def launch(x: Array, operands: Sequence[Array], outputs: Sequence[Array]) -> None:
            kernel(x, *operands, *outputs)

        return launch


def python_source(formula: Formula) -> str:
    """The formula as a Numba loop. Only our own templates and numbers enter it, never a net's text."""
    operands = [f"p{i}" for i in range(len(formula.by_column))]
    outputs = [f"y{i}" for i in range(len(formula.outputs))]
    per_row = [
        f"{p}_row = {p}[row % len({p}){'' if varies else ', 0'}]"
        for p, varies in zip(operands, formula.by_column, strict=True)
    ]
    body = []
    for i, step in enumerate(formula.steps):
        if step.name == "input":
            text = "x[row, column]"
        elif step.name == "operand":
            text = f"p{step.arguments[0]}_row" + "[column]" * formula.by_column[step.arguments[0]]
        else:
            text = step.primitive.python.format(*(f"v{argument}" for argument in step.arguments))
        body.append(f"v{i} = np.{step.dtype.name.replace('bool', 'bool_')}({text})")
    body += [f"{y}[row, column] = v{step}" for y, step in zip(outputs, formula.outputs, strict=True)]
    return "\n".join(
        [
            "import numpy as np",
            "from blobflow.runtime.jit import jit",
            "@jit",
            f"def fused({', '.join(['x', *operands, *outputs])}):",
            "    for row in range(x.shape[0]):",
            *(f"        {line}" for line in per_row),
            "        for column in range(x.shape[1]):",
            *(f"            {line}" for line in body),
            "",
        ]
    )


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Any:
    name = f"blobflow_fused_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    path = cache_path("kernels", f"{name}.py")
    # Numba keeps machine code beside the source file. The file is never read: what runs is `source`.
    with contextlib.suppress(OSError, Error):
        if not path.exists():
            make_parent(path)
            with write_whole(path) as file:
                file.write(source.encode())
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, path, "exec"), vars(module))
    return module.fused
