"""The calling convention of native kernels.

A kernel is `function(words, frame, first, stop)`, and computes the work items from `first` to `stop`. No result depends
on how the items are shared out. The words are its arguments, so a new shape compiles nothing. The frame says where the
buffers of this run are, so threads can share the words.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.symbolic import has_symbols
from blobflow.runtime.jit import emitter, llvm
from blobflow.runtime.jit.emitter import Operand, Value, load, select, store
from blobflow.runtime.jit.kernel_cache import file_digest
from blobflow.runtime.native.views import Buffer, View

MOVE_WORK = 8  # the cost of moving one number through the caches, in the unit of all work: a GEMM's multiply-add

# A frame's fields, as byte offsets.
ARRAYS = 0  # the address of the launch's arguments, which are NumPy arrays
LOCAL = 8  # the address of this thread's own buffers
ITERATION = 16  # of the enclosing loop
STATUS = 24  # the address of a word that a kernel sets to have the plain operators run instead
SAMPLE = 32  # the iteration divided by the loop's `heads`
FRAME_BYTES = 40

ARRAY_DATA = object.__basicsize__  # the offset of an ndarray's data pointer
LOCAL_SLOT = -1


class Task(NamedTuple):
    """One call of a kernel.

    `write(frame, first, stop, arguments, variant)` emits the kernel, once for each `variant`. `arguments` is a tree of
    tuples whose leaves are ints and Views. `write` gets the same tree with Values and Pointers. Only `arguments` may
    hold symbolic sizes. The kernel's `items` are its independent pieces, and `work` is their cost in multiply-adds.
    """

    write: Callable[..., None]
    variant: Hashable
    arguments: Any
    items: int
    work: int


class Banding(NamedTuple):
    """How a kernel computes a band of its outputs (bands.py): `plan` gives a Task with an item for each line.

    A line is a row of an image for sliding windows, and a row of the result, which is one pixel, for a GEMM.
    """

    plan: Callable[..., Task]
    lines: int
    depth: int  # the multiply-adds of one result
    # The stride, padding and span with which lines read those of the first input. Without it, line i reads line i.
    window: tuple[int, int, int] | None = None


@dataclass(eq=False)
class Job:
    """A kernel with its operands, before it is planned: `plan(views)` gives its Task.

    `views[:reads]` are read, and the rest are written. If the job falls into independent parts along an axis of each
    view, `axes` names those, with None for a view that all parts share.
    """

    plan: Callable[[Sequence[View]], Task]
    views: Sequence[View]
    reads: int
    axes: Sequence[int | None] | None = None
    samples: int = 1  # how many parts the job has by its nature, if they are samples or heads and not mere rows
    heads: int = 1  # the size of the axis after each of `axes`, if the parts are independent along that too
    sources: Sequence[Any] = ()  # the operators that it computes
    banding: Banding | None = None
    # In a Loop, iteration i computes only `count` items from `start + i * step` on: (start, step, count).
    band: tuple[int, int, int] | None = None


@dataclass(eq=False)
class Loop:
    """Runs its jobs `count` times, with their views advancing. Parallel iterations each stay on one thread."""

    jobs: Sequence[Job]
    count: int
    is_parallel: bool
    sources: Sequence[Any] = field(default=())
    heads: int = 1  # the iterations after which views jump


class Pointer(NamedTuple):
    """A View inside a kernel. Its strides count bytes."""

    address: Value
    dtype: DType
    shape: Sequence[Value]
    strides: Sequence[Value]

    def at(self, *coordinates: "Operand | None") -> Value:
        """The address of the element at these leading coordinates. None stands for 0."""
        address = self.address
        for coordinate, stride in zip(coordinates, self.strides, strict=False):
            address = address if coordinate is None else address + stride * coordinate
        return address


def decline(frame: Value) -> None:
    """Emits the request that the plain operators run instead. They raise the error, or give the exact infinities."""
    store(load(frame + STATUS), 1)


def unravel(number: Value, sizes: Sequence[Value]) -> list[Value]:
    """The coordinates of an element in C order."""
    coordinates = []
    for size in reversed(sizes[1:]):
        number, coordinate = divmod(number, size)
        coordinates.append(coordinate)
    return [number, *reversed(coordinates)] if sizes else []


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list) and type(tree) is not View:
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def words_of(arguments: Any, place: Callable[[Buffer], tuple[int, int]]) -> list[int]:
    """Flattens a Task's arguments. `place` gives a buffer's slot among the launch's arrays, and its offset there."""
    words: list[int] = []
    for leaf in leaves(arguments):
        if type(leaf) is View:
            (slot, start), size = place(leaf.buffer), leaf.dtype.itemsize
            words += slot, start + leaf.offset * size, leaf.advance * size, leaf.jump * size, *leaf.shape
            words += (stride * size for stride in leaf.strides)
        else:
            words.append(leaf)
    return words


def _structure(tree: Any) -> Hashable:
    if type(tree) is View:
        return tree.dtype.str, len(tree.shape)
    return tuple(map(_structure, tree)) if isinstance(tree, tuple | list) else None


def _parameters(tree: Any, next_word: Callable[[], Value], frame: Value) -> Any:
    """Emits the loads that undo `words_of`."""
    if type(tree) is View:
        slot, offset, advance, jump = (next_word() for _ in range(4))
        array = load(load(frame + ARRAYS) + emitter.maximum(slot, 0) * 8)
        start = load(select(slot == LOCAL_SLOT, frame + LOCAL, array + ARRAY_DATA))
        shape, strides = ([next_word() for _ in tree.shape] for _ in range(2))
        moved = advance * load(frame + ITERATION) + jump * load(frame + SAMPLE)
        return Pointer(start + offset + moved, tree.dtype, shape, strides)
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", list)([_parameters(branch, next_word, frame) for branch in tree])
    return next_word()


_kernels: dict[Hashable, int] = {}


def kernel_address(task: Task) -> int:
    key = task.write, task.variant, _structure(task.arguments)
    if key not in _kernels:
        # Cached code is not emitted again, so nothing would record that it holds only for the size's present value.
        assert not has_symbols(tuple(leaves(task.variant))), "a kernel's variant must hold no symbolic size"
        _kernels[key] = compiled(task.write, 4, functools.partial(_write_kernel, task), key[1:])
    return _kernels[key]


def _write_kernel(task: Task, words: Value, frame: Value, first: Value, stop: Value) -> None:
    offsets = iter(range(0, sys.maxsize, 8))
    arguments = _parameters(task.arguments, lambda: load(words, offset=next(offsets)), frame)
    task.write(frame, first, stop, arguments, task.variant)


def compiled(origin: Callable[..., Any], parameters: int, body: Callable[..., Any], variant: object = None) -> int:
    """Returns the address of the C function that `body` emits.

    Its code may depend on `variant`, and on the source files in the folder of `origin` and in those of the backend.
    """
    sources = _folder_digests(origin.__code__.co_filename), _folder_digests(__file__), _folder_digests(llvm.__file__)
    write = functools.partial(emitter.write_function, parameters=parameters, body=body)
    return llvm.function_address(origin.__name__.strip("_"), repr((origin.__module__, variant, sources)), write)


@functools.cache
def _folder_digests(file: str) -> list[str]:
    return [file_digest(name) for name in sorted({file, *map(str, Path(file).parent.glob("*.py"))})]
