"""What a blob can hold besides a dense array or `bytes`: ragged batches and handles."""

import importlib
import itertools
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blobflow.proto.errors import DataError
from blobflow.runtime.ir.spec import Spec

Array: TypeAlias = NDArray[Any]  # or CuPy's array, on a GPU


# Neither this nor Handle derives from ABC, whose isinstance is several times slower.
class Ragged:
    """Samples of different sizes in one buffer. `data` is on any device; what divides it is on the host."""

    data: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @abstractmethod
    def holding(self, data: Array) -> Self:
        """Other data, divided the same way."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Returns the batch with its data as a PyTorch tensor that `Tensor.to` has moved or converted. Strings stay."""
        data: Any = self.data
        if not hasattr(data, "to"):
            if data.dtype.hasobject:
                return self
            data = importlib.import_module("torch").from_dlpack(data)
        return self.holding(data.to(*args, **kwargs))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _sample(self, i: int) -> Any: ...

    def __getitem__(self, i: int) -> Any:
        return self._sample(range(len(self))[i])

    def __iter__(self) -> Iterator[Any]:
        return map(self._sample, range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} {self.dtype} samples>"


class TensorList(Ragged):
    """A batch whose samples have one rank and dtype, and each its own shape."""

    def __init__(self, data: Array, shapes: NDArray[np.int64]) -> None:
        self.data = data  # flat
        self.shapes = shapes  # a row per sample
        self.offsets = offsets_of(shapes.prod(axis=1))

    @classmethod
    def of(cls, samples: Sequence[Array]) -> Self:
        shapes = np.array([sample.shape for sample in samples], np.int64)
        return cls(np.concatenate([sample.reshape(-1) for sample in samples]), shapes)

    def holding(self, data: Array) -> Self:
        return type(self)(data, self.shapes)

    def part(self, first: int, stop: int) -> Self:
        part, offsets = object.__new__(type(self)), self.offsets[first : stop + 1]  # which are not summed again
        part.data, part.shapes = self.data[offsets[0] : offsets[-1]], self.shapes[first:stop]
        part.offsets = offsets - offsets[0]
        return part

    def as_lod(self, levels: int, row_dims: Sequence[Any] | None = None) -> "LoDTensor":
        """Each sample as one sequence, whose first `levels` dimensions count its subsequences and rows."""
        lod, parents = [], np.ones(len(self), np.int64)
        for level in range(levels):
            lod.append(offsets_of(self.shapes[:, level].repeat(parents)))
            parents = parents * self.shapes[:, level]
        row_dims = self.shapes[0, levels:].tolist() if row_dims is None else row_dims
        return LoDTensor(self.data.reshape(int(lod[-1][-1]), *row_dims), lod)

    def __len__(self) -> int:
        return len(self.shapes)

    def _sample(self, i: int) -> Array:
        return self.data[self.offsets[i] : self.offsets[i + 1]].reshape(self.shapes[i].tolist())


class LoDTensor(Ragged):
    """Rows grouped into sequences. `lod` holds the offsets of each level, outermost first."""

    def __init__(self, data: Array, lod: Sequence[NDArray[np.int64]]) -> None:
        self.data = data
        self.lod = tuple(lod)

    @classmethod
    def checked(cls, data: Array, lod: Sequence[Sequence[int]]) -> Self:
        try:
            levels = [np.array(level) for level in lod]
        except (TypeError, ValueError):
            levels = []
        if not levels or data.ndim == 0 or any(level.ndim != 1 or level.dtype.kind not in "iu" for level in levels):
            raise DataError("lod must be a list of levels, each a list of integer offsets into the rows")
        ends = [*(len(level) - 1 for level in levels[1:]), len(data)]
        for depth, (level, end) in enumerate(zip(levels, ends, strict=True)):
            if level[0] != 0 or level[-1] != end or (level[1:] < level[:-1]).any():
                raise DataError(
                    f"level {depth} of the lod must start at 0, never decrease and end at {end}",
                    "give offsets, not lengths: sequences of 2 and 3 rows are [[0, 2, 5]]",
                )
        return cls(data, [level.astype(np.int64) for level in levels])

    @classmethod
    def join(cls, parts: Sequence["LoDTensor"]) -> Self:
        """The sequences of all the parts, in order."""
        return cls(np.concatenate([part.data for part in parts]), appended_lod(parts))

    def holding(self, data: Array) -> Self:
        return type(self)(data, self.lod)

    def __len__(self) -> int:
        return len(self.lod[0]) - 1

    def part(self, first: int, stop: int) -> Self:
        lod = []
        for level in self.lod:
            lod.append(level[first : stop + 1] - level[first])
            first, stop = level[first], level[stop]
        return type(self)(self.data[first:stop], lod)

    def _sample(self, i: int) -> "Array | LoDTensor":
        sequence = self.part(i, i + 1)
        return LoDTensor(sequence.data, sequence.lod[1:]) if len(self.lod) > 1 else sequence.data


def appended_lod(parts: Sequence[LoDTensor]) -> list[NDArray[np.int64]]:
    levels = zip(*(part.lod for part in parts), strict=True)
    return [offsets_of(np.concatenate([np.diff(offsets) for offsets in level])) for level in levels]


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


_handle_numbers = itertools.count()


class Handle:
    """A blob with state of its own, such as a queue or a reader. Handles are safe to share between threads."""

    # The operator and inputs that made it, so that the same operator can keep it.
    origin: tuple[Any, ...] = ()
    waiting: Any = 0  # records that it holds, which replacing it would lose
    exposed = False  # the user's program holds it, and may act on it at any time

    def __init__(self) -> None:
        self.number = next(_handle_numbers)  # unlike id(), never reused

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @property
    def proxy(self) -> Any:
        """For its spec. Programs cache those, and must not keep the threads and files of a handle that is replaced."""
        return weakref.proxy(self)

    @property
    def signature(self) -> Any:
        """Changes whenever `spec` does."""
        return self.number

    def close(self) -> None:
        """Releases threads and files, and wakes whoever waits on it."""


# What a blob holds. The workspace, the context and the steps take this type, so that mypy checks their cases.
Value: TypeAlias = Array | bytes | TensorList | LoDTensor | Handle
# A value whose kind follows from a Spec, a Port or a Field that was checked earlier, which mypy cannot see. In a
# reader's workers it may also be a lazy form of a column, such as a crop that has not been computed yet.
Checked: TypeAlias = Any
