"""Pixel rules as CUDA C, with a thread for each pixel and a row of the grid for each job."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from blobflow.operators.images.edits import colors, jobs, loops
from blobflow.operators.images.edits.code import INT32, INT64, Code, JobRow, Pixel, Raster, Term
from blobflow.operators.images.edits.jobs import PixelFormat
from blobflow.operators.images.edits.sampling import sampling_rules
from blobflow.runtime.ir.spec import DType

_BOOL = np.dtype(bool)
_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int16": "short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
# The compiler may not fuse these products with a sum, so they round as the host's do.
_PRODUCTS = {"float32": "__fmul_rn({}, {})", "float64": "__dmul_rn({}, {})"}
_PRELUDE = """#ifndef __CUDACC__
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
#define atomicAdd(address, value) (*(address) += (value))
#endif"""
_FIRST_THREAD, _THREADS = "blockIdx.x * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"


def _operator(symbol: str, reflected: bool = False, gives: DType | None = None) -> Callable[["Name", Any], "Name"]:
    def method(self: "Name", other: Any) -> "Name":
        operands = self.text, _text(other, self.dtype)
        form = _PRODUCTS.get(self.dtype.name) if symbol == "*" else None
        text = (form or f"{{}} {symbol} {{}}").format(*operands[:: -1 if reflected else 1])
        return self.code.named(text, gives or self.dtype)

    return method


def _text(term: Any, dtype: DType) -> str:
    if isinstance(term, Name):
        return term.text
    return f"(({_TYPES[dtype.name]}){float(term) if dtype.kind == 'f' else int(term)!r})"


class Name:
    """A C variable."""

    def __init__(self, code: "CudaCode", text: str, dtype: DType) -> None:
        self.code, self.text, self.dtype = code, text, dtype

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __truediv__ = __floordiv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    __and__, __or__, __rshift__ = map(_operator, ("&", "|", ">>"))
    __lt__, __le__, __gt__, __ge__ = (_operator(symbol, gives=_BOOL) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("==", gives=_BOOL), _operator("!=", gives=_BOOL)  # type: ignore[assignment]

    def astype(self, dtype: DType) -> "Name":
        return self if dtype == self.dtype else self.code.named(self.text, dtype)

    def get(self) -> "Name":
        return self.code.named(self.text, self.dtype)

    def set(self, value: Any) -> None:
        self.code.lines.append(f"{self.text} = {_text(value, self.dtype)};")


class CudaCode(Code):
    def __init__(self, format: PixelFormat) -> None:
        super().__init__(format)
        self.lines = [_PRELUDE]

    def named(self, text: str, dtype: DType) -> Name:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{_TYPES[dtype.name]} {name} = {text};")
        return Name(self, name, dtype)

    @contextlib.contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self.lines.append(opening + " {")
        yield
        self.lines.append("}")

    def _for(self, start: str, stop: str, step: str, dtype: DType = INT32) -> Iterator[Name]:
        i = f"i{len(self.lines)}"
        with self._block(f"for ({_TYPES[dtype.name]} {i} = {start}; {i} < {stop}; {i} += {step})"):
            yield Name(self, i, dtype)

    def kernel(self, name: str) -> Iterator[JobRow]:
        """Emits a kernel that takes a count of jobs and their table, and yields the job of a row of the grid."""
        with self._block(f'extern "C" __global__ void {name}(long long jobs, const double* table)'):
            for row in self._for("blockIdx.y", "jobs", "gridDim.y", INT64):
                yield JobRow(self, self.named(f"(long long)(table + {row.text} * {jobs.SIZE})", INT64))

    def shared_loop(self, stop: Term) -> Iterator[Name]:
        """Emits a loop whose iterations the threads of a job share."""
        return self._for(_FIRST_THREAD, _text(stop, INT32), _THREADS)

    def constant(self, number: float, dtype: DType) -> Term:
        return self.named(_text(number, dtype), dtype)

    def variable(self, initial: Term, by_pixel: bool = True) -> Term:
        return initial.get()

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        dtype = (a if isinstance(a, Name) else b).dtype
        return self.named(f"{condition.text} ? {_text(a, dtype)} : {_text(b, dtype)}", dtype)

    def any(self, condition: Term) -> Term:
        return condition

    def floor(self, x: Term) -> Term:
        return self.named(f"{'floorf' if x.dtype.itemsize == 4 else 'floor'}({x.text})", x.dtype)

    def when(self, condition: Term) -> contextlib.AbstractContextManager[None]:
        return self._block(f"if ({condition.text})")

    def loop(self, start: Term, stop: Term) -> Iterator[Term]:
        return self._for(_text(start, INT32), _text(stop, INT32), "1")

    def _element(self, address: Term, dtype: DType, index: Term) -> str:
        return f"(({_TYPES[dtype.name]}*){address.text})[{_text(index, INT32)}]"

    def load(self, address: Term, dtype: DType, index: Term = 0) -> Term:
        return self.named(self._element(address, dtype, index), dtype)

    def store(self, address: Term, index: Term, value: Term) -> None:
        self.lines.append(f"{self._element(address, value.dtype, index)} = {value.text};")

    def pixels(self, rows: Term, columns: Term) -> Iterator[tuple[Term, Term]]:
        for i in self.shared_loop(rows * columns):
            self._y = i // columns
            self._x = i - self._y * columns
            yield self._y, self._x

    def _channels(self, image: Raster, index: Term, count: int) -> list[Term]:
        return [index + image.count * c if self.format.planar else index * count + c for c in range(count)]

    def read(self, image: Raster, y: Term, x: Term) -> Pixel:
        places = self._channels(image, self.minimum(y * image.pitch + x, image.count - 1), self.format.channels)
        return [self.load(image.address, self.format.dtype, place).astype(self.held) for place in places]

    def write(self, image: Raster, pixel: Pixel) -> None:
        for place, value in zip(self._channels(image, self._y * image.pitch + self._x, len(pixel)), pixel, strict=True):
            self.store(image.address, place, value.astype(self.format.dtype))

    def tally(self, address: Term, bins: list[Term]) -> None:
        self.lines += [f"atomicAdd(&{self._element(address, INT32, index)}, 1);" for index in bins]

    def accumulate(self, total: Term, value: Term) -> None:
        total.set(total + value)

    def add_to(self, address: Term, total: Term) -> None:
        self.lines.append(f"atomicAdd((unsigned long long*){address.text}, (unsigned long long){total.text});")


@functools.cache
def source(format: PixelFormat) -> str:
    """The kernel `edit`, which has every rule, and for pixels with colours also `measure` and `tabulate`."""
    code = CudaCode(format)
    for job in code.kernel("edit"):
        for sampling in sampling_rules(format):
            with code.when(job.sampling == sampling):
                loops.edit(code, job, sampling)
    if format.has_colors:
        for job in code.kernel("measure"):
            colors.measure(code, job)
        for job in code.kernel("tabulate"):
            for channel in code.shared_loop(format.channels):
                colors.tabulate(code, job, channel)
    return "\n".join(code.lines)
