"""The interface against which pixel rules are written, so that one rule gives code for the host and for a GPU.

A rule is a Python function that runs once, at compile time. Arithmetic on a `Term` emits an instruction. A term that
depends on the pixel is a vector on the host, so only terms that depend on the job alone may steer `when` and `loop`.
The operands of an operator have one dtype, which a Python number takes on.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.jobs import PixelFormat
from blobflow.runtime.ir.spec import DType

Term: TypeAlias = Any
Pixel: TypeAlias = list[Term]  # a term for each channel
INT32, INT64, UINT32, FLOAT32, FLOAT64 = map(np.dtype, ("int32", "int64", "uint32", "float32", "float64"))


class Raster(NamedTuple):
    """An image in memory: its address, the pixels in a row, and the pixels in all."""

    address: Term
    pitch: Term
    count: Term


class Code(ABC):
    """Emits a kernel for one pixel format. Channels of uint8 are held as int32."""

    def __init__(self, format: PixelFormat) -> None:
        self.format = format
        self.held = INT32 if format.dtype.itemsize == 1 else format.dtype

    @abstractmethod
    def constant(self, number: float, dtype: DType) -> Term: ...

    @abstractmethod
    def variable(self, initial: Term, by_pixel: bool = True) -> Term:
        """A term with `get` and `set`, for what a loop or a branch changes."""

    @abstractmethod
    def where(self, condition: Term, a: Term, b: Term) -> Term: ...

    @abstractmethod
    def any(self, condition: Term) -> Term:
        """Whether it holds for any of the pixels that are computed together. The result may steer `when`."""

    @abstractmethod
    def floor(self, x: Term) -> Term: ...

    @abstractmethod
    def when(self, condition: Term) -> AbstractContextManager[None]: ...

    @abstractmethod
    def loop(self, start: Term, stop: Term) -> Iterator[Term]:
        """Emits a loop, and yields its int32 index once."""

    @abstractmethod
    def load(self, address: Term, dtype: DType, index: Term = 0) -> Term:
        """An element of an array. The index may depend on the pixel."""

    @abstractmethod
    def store(self, address: Term, index: Term, value: Term) -> None: ...

    @abstractmethod
    def pixels(self, rows: Term, columns: Term) -> Iterator[tuple[Term, Term]]:
        """Emits a loop over a rectangle, and yields y and x once. On the host, x may go past the last column."""

    @abstractmethod
    def read(self, image: Raster, y: Term, x: Term) -> Pixel:
        """The pixel at a position that is not negative. One past the image's end gives any of its pixels."""

    @abstractmethod
    def write(self, image: Raster, pixel: Pixel) -> None:
        """Stores the pixel at which the loop of `pixels` stands."""

    @abstractmethod
    def tally(self, address: Term, bins: list[Term]) -> None:
        """Inside `pixels`, adds one to each of these elements of an array of int32."""

    @abstractmethod
    def accumulate(self, total: Term, value: Term) -> None:
        """Inside `pixels`, adds a value to a variable."""

    @abstractmethod
    def add_to(self, address: Term, total: Term) -> None:
        """After `pixels`, adds an int64 variable, summed over all pixels, to the number at an address."""

    def minimum(self, a: Term, b: Term) -> Term:
        return self.where(a > b, b, a)

    def maximum(self, a: Term, b: Term) -> Term:
        return self.where(a < b, b, a)

    def clip(self, x: Term, low: Term, high: Term) -> Term:
        return self.minimum(self.maximum(x, low), high)

    def truncated(self, x: Term) -> Term:
        """A float32 as a channel. For uint8 it is clipped, and loses its fraction."""
        return self.clip(x, 0, 255).astype(INT32) if self.held == INT32 else x

    def rounded(self, x: Term) -> Term:
        return self.truncated(x + 0.5) if self.held == INT32 else x


class JobRow:
    """The row of the job table at an address. Its numbers are loaded at once, ahead of the loop over pixels."""

    def __init__(self, code: Code, address: Term) -> None:
        def number(column: int, dtype: DType = INT32) -> Term:
            return code.load(address, FLOAT64, column).astype(dtype)

        self.address, self.data = address, number(jobs.DATA, INT64)
        self.height, self.width = number(jobs.HEIGHT), number(jobs.WIDTH)
        self.rows, self.columns = number(jobs.ROWS), number(jobs.COLUMNS)
        self.source = Raster(number(jobs.SOURCE, INT64), self.width, self.height * self.width)
        self.target = Raster(number(jobs.TARGET, INT64), number(jobs.PITCH), number(jobs.PLANE))
        self.sampling, self.color_count, self.first_color = map(number, (jobs.SAMPLING, jobs.COLOR_COUNT, jobs.COLORS))
        self.parameters = [number(jobs.PARAMETERS + i, FLOAT64) for i in range(jobs.MOST_PARAMETERS)]
        self.fill = [
            code.load(address + 8 * jobs.FILL, code.format.dtype, min(c, jobs.MOST_FILLS - 1)).astype(code.held)
            for c in range(code.format.channels)
        ]
